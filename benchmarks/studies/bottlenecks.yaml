# Each variant is built to have the bottleneck that it is named after. The report's diagnosis should agree.
question: Is each bottleneck diagnosed as what it is?
base: { train.epochs: 1 }
variants:
  compute: {}
  data: { train.data_on_device: false, train.num_workers: 0, train.pin_memory: true, model.name: tiny }
  launch: { train.cuda_graph: false }
