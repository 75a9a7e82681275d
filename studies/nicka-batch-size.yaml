extends: _nicka
question: Which batch size is best for time and for accuracy?
notes:
  - The sizes around 128, and ResNet-18 from scratch, are chosen here. The learning rate is the same at each size.
base: {train.epochs: 14}
grid:
  train.batch_size: [128, 32, 64, 256]
tolerates: [out_of_memory]
scales:
  brief:
    base: {train.epochs: 1, data.holdout: 0.01, data.fraction: 0.25859}  # 12,800 images
claims:
  - text: No other batch size trains faster than 128.
    published: 128 is best
    figure: images_per_second
    against: {train.batch_size: 128}
    at_most: 1
    tolerance: 0.03
  - text: No other batch size is more accurate than 128.
    published: 128 is best
    figure: accuracy
    against: {train.batch_size: 128}
    at_most: 0
    tolerance: 0.005
  - {text: Accuracy at 128 after 14 epochs., published: 71%, figure: accuracy, of: {train.batch_size: 128}, about: 0.71}
