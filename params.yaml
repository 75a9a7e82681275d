study: speedups           # speedups, single, switches, ladder, another name in studies/, or a path
repeats: 3                # rounds, or auto: until the verdicts resolve or measure.budget_minutes ends
seed: 0                   # of the first round; each later round adds 1
baseline:
  batch_size: 128         # the tutorial reference keeps this and one process, so that sweeps reuse it
data:
  name: auto              # cifar10 with a GPU, else digits; or cifar10, cifar100, digits, synthetic
  path: null              # a copy of CIFAR that you have: an archive, an unpacked folder or Parquet
  fraction: 1.0           # of the training images, above 0 and up to 1
  holdout: 0.0            # share of the training images to evaluate on in place of the test set
  image_size: null        # pixels a side, resized on the device; null keeps the data's own
  augment: auto           # none, or a list of shift, flip; auto: CIFAR shifts 4 px and flips, digits shift 1 px
model:
  name: auto              # resnet18 with a GPU, else tiny; or resnet18, tiny, file.py:function
  pretrained: false       # false; to start from weights, load them in a file.py:function
train:
  epochs: 10              # 1 or more
  batch_size: 128         # per process and forward pass, as in PyTorch
  batch_scope: process    # or total: batch_size is split over the processes
  accumulation: 1         # effective batch = batch_size x accumulation x processes
  amp: auto               # off (PyTorch's default: TF32 convolutions), fp32 (strict), tf32, fp16, bf16; true is auto
  pin_memory: auto        # true, false: pinned batches and asynchronous copies, when data_on_device is false
  num_workers: auto       # 0 or more loader processes, when data_on_device is false
  data_on_device: auto    # true, false: keep and augment the data on the GPU
  channels_last: auto     # true, false: the memory layout that tensor cores prefer
  cudnn_benchmark: auto   # true, false: let cuDNN time its kernels during set-up
  fused_optimizer: auto   # true, false: one kernel for the whole update
  compile: auto           # true, false; auto compiles only where the run is long enough to repay it
  compile_cache: cold     # cold: every trial compiles from nothing; warm: every trial finds a filled cache
  cuda_graph: auto        # true, false: replay the whole step as a CUDA graph
  activations: keep       # keep: they stay on the device for the backward pass
  deterministic: false    # true uses only kernels that repeat bit for bit
optim:
  name: sgd               # sgd, adam, adamw
  lr: auto                # SGD 0.1 and Adam 0.001 at an effective batch of 128, scaled with it; or a number
  momentum: 0.9           # SGD's, from 0 to below 1
  nesterov: true          # true, false: SGD's kind of momentum
  weight_decay: 5.0e-4    # 0 or more
  schedule: one_cycle     # one_cycle, cosine, constant
  clip: null              # the largest gradient norm; null does not clip
launch:
  processes: auto         # 1 or more; auto is every visible GPU, or 1 on a CPU
  nodes: 1                # 1: trials run on one machine
measure:
  fresh: null             # any new word or number measures everything again; null reuses the newest trials
  budget_minutes: 30      # for repeats: auto
  warm_up: true           # true, false: an untimed start before each compared variant's first trial
  profile: true           # true, false: profile each variant
verdict:
  margin: 0.03            # times within this fraction of each other are `same`
  accuracy_loss: 0.01     # accuracy is `kept` when it is shown to fall by less than this fraction
  target_accuracy: null   # a fraction: also report the time and energy to reach it
  price_per_gpu_hour: null # a number: also report the cost
