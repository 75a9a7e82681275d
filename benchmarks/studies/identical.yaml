# A verdict of faster or slower here is a false one.
question: Do four copies of one config differ?
base: { train.epochs: 1 }
variants: { a: {}, b: {}, c: {}, d: {} }
