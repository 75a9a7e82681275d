study: speedups           # the study to run: speedups, single, switches, ladder, another name in studies/, or a path
scale: brief              # the size of a published study: brief takes minutes, full is as published
repeats: 3                # trials per variant; auto adds rounds until the verdicts resolve
seed: 0                   # the first round's random seed; each later round adds 1
script:
  command: null           # your own training command, as in python train.py; null trains the built-in classifier
  minimize: null          # where to find its metric if lower is better, as in 'val loss (\S+)'
  maximize: null          # the same if higher is better; with neither, only time is judged
  tolerance: 1%           # how much worse the metric may be and still be `kept`, as in 0.02 or 2%
  inputs: []              # the data files and folders that it reads; if one changes, it runs again
  placeholders: {}        # values for the command's {placeholders}, which a study's grid can vary
  tuned: false            # true lets auto under train turn switches on; false leaves the script as written
  revision: null          # run it at this git revision; null uses your files as they are
  timeout: null           # end a trial after this many seconds; null waits for it
baseline:
  batch_size: 128         # the tutorial baseline's batch size, which sweeps of train.batch_size leave alone
data:
  name: auto              # the dataset: cifar10, cifar100, digits, synthetic or folder
  path: null              # your class folders, a table of labels (CSV, Parquet), a data set on the hub, or a copy of CIFAR
  image_column: auto      # the table's column of file names or images
  label_column: auto      # the table's column of labels
  split_column: auto      # the table's column that says train or test; none ignores it
  group_column: auto      # the table's column, such as a patient's id, whose rows stay on one side of a split; none ignores it
  image_folder: null      # the folder of the images that the table names; null searches in and below the table's
  fraction: 1.0           # train on this fixed, class-balanced fraction of the training set
  holdout: 0.0            # validation split: fraction of training images to evaluate on instead of the test set
  image_size: null        # resolution in pixels; null keeps the data's, auto takes the model's
  augment: auto           # none, or a list of shift (padded RandomCrop), flip, vertical_flip, crop (RandomResizedCrop)
  shift_pixels: auto      # the largest shift in pixels; auto is an eighth of the side
  padding: black          # padding for shift: black or reflect
  crop_area: 0.35         # the smallest scale for RandomResizedCrop, as a fraction of the area
  crop_from: square       # RandomResizedCrop cuts from the resized square, or from the original photo, which streams
  auto_augment: none      # randaugment or trivialaugment (TrivialAugmentWide), drawn for each image
  randaugment_ops: 2      # RandAugment's operations per image (num_ops)
  randaugment_magnitude: 9 # RandAugment's magnitude
  mean: auto              # normalisation mean; auto takes the pretrained weights', else the data's
  std: auto               # normalisation standard deviation; auto as for mean
  resize: crop            # how images become square: crop (CenterCrop), squash or pad (black bars)
  test_share: 0.2         # fraction of images to test on, if the folder has no test split
  split_seed: 0           # the random seed of that split
  stream: auto            # read image files in every epoch instead of caching their pixels
  alternate_flips: false  # flip each image in every second epoch instead of at random
  early_sizes: []         # progressive resizing: one resolution for each of the first epochs
  cutout: 0               # Cutout (random erasing): the square's side in pixels; 0 is off
  transform: null         # your own transform of each training batch, as file.py:function
  mixup: 0                # mixup's alpha, such as 0.2; 0 is off
  cutmix: 0               # CutMix's alpha, such as 1.0; 0 is off
  test_views: 1           # test-time augmentation (TTA): 1 is off, 2 adds a flip, 6 also adds shifts
  view_share: 1.0         # fraction of test images, least confident first, that get test-time augmentation
model:
  name: auto              # a torchvision or timm name, file.py:function, tiny, sprint or sprint_lean
  pretrained: false       # fine-tune the published weights, with a new head
  weights: null           # a checkpoint or state dict to start from
  weights_key: null       # the part of that file to load; null finds the one that fits
  stem: auto              # original, or small for a CIFAR-style first convolution
  dropout: null           # the dropout rate; null keeps the model's own
  freeze: false           # freeze the backbone and train only the head (linear probe)
  whiten: false           # initialise the first convolution by patch whitening, and freeze it
  args: {}                # keyword arguments for the model's builder; env:NAME reads a secret from the environment
train:
  epochs: 10              # passes over the training set
  batch_size: 128         # images per process and forward pass
  batch_scope: process    # process, or total to split batch_size over the processes
  accumulation: 1         # gradient accumulation steps; effective batch = batch_size x accumulation x processes
  amp: auto               # mixed precision (AMP): bf16, fp16, tf32, fp32 or off; true means auto
  pin_memory: auto        # DataLoader's pinned memory, with non-blocking copies
  num_workers: auto       # DataLoader workers per process
  data_on_device: auto    # keep and augment the dataset on the GPU, without a DataLoader
  gpu_decode: auto        # decode streamed JPEGs on the GPU with nvJPEG
  channels_last: auto     # use the channels_last (NHWC) memory format
  cudnn_benchmark: auto   # cuDNN autotuning (torch.backends.cudnn.benchmark)
  fused_optimizer: auto   # update the weights with one kernel (fused=True)
  fused_kernels: auto     # use Windtunnel's Triton kernels for norms, pooling, activations and augmentation
  compile: auto           # use torch.compile; on a GPU, auto measures whether it, the kernels and autotuning pay
  compile_cache: cold     # cold compiles anew in every trial; warm starts with a filled cache
  cuda_graph: auto        # replay the whole training step as a CUDA graph
  activations: keep       # keep, recompute (gradient checkpointing) or offload (to CPU memory)
  deterministic: false    # use only deterministic algorithms, for reproducible weights
optim:
  name: sgd               # the optimizer: sgd, adam, adamw or muon
  lr: auto                # the learning rate; auto scales it with the effective batch
  momentum: 0.9           # SGD's momentum
  nesterov: true          # use Nesterov momentum in SGD
  weight_decay: 5.0e-4    # weight decay
  decay_norms_and_biases: true # false exempts normalisation layers and biases from weight decay
  schedule: one_cycle     # the learning rate scheduler: one_cycle, cosine, linear, constant or exponential
  decay: 0.975            # the exponential schedule's factor per epoch (gamma)
  warmup_epochs: 0        # epochs of linear learning rate warm-up; may be a fraction
  label_smoothing: 0.0    # label smoothing, in the training loss only
  class_weights: null     # weigh the training loss by class: balanced, or a list such as [1, 5]; null is off
  loss: null              # your own training loss, as file.py:function; null is cross-entropy
  clip: null              # the threshold for gradient clipping; null is off
  clip_by: norm           # clip the gradient's norm, or each value
  muon_lr: 0.05           # Muon's peak learning rate: about the fraction of a weight's norm that a step moves it by
  muon_momentum: 0.9      # Muon's momentum
  average: null           # decay per step of an exponential moving average (EMA) of the weights, such as 0.99; null is off
launch:
  processes: auto         # data-parallel (DDP) processes per node, one per GPU
  nodes: 1                # machines per trial
  data_parallel: 0        # GPUs for nn.DataParallel; 0 is off
  address: null           # where other nodes reach the first; null uses its host name
  checkpoint_seconds: auto # seconds between checkpoints for resuming; null writes none
  join_seconds: 600       # how long to wait for the other nodes
  hang_seconds: 900       # end a trial after this long without progress
  slurm:
    partition: null       # the partition for `windtunnel submit`; null is the cluster's default
    account: null         # the account to charge; null is your default
    gpus: 1               # GPUs per node, as in 4 or a100:4; 0 runs on the CPU
    cpus: auto            # CPUs per node; auto is 6 per GPU, or 4 without one
    memory: null          # memory per node, as in 64G; null is the cluster's default
    time: "04:00:00"      # the time limit of one allocation, at least 2 minutes
    setup: []             # shell lines to run first, as in [module load cuda]
measure:
  fresh: null             # a label: any new value measures everything again
  budget_minutes: 30      # the time budget for repeats: auto
  warm_up: true           # launch each compared variant once, untimed, before its first trial
  profile: true           # profile each variant with torch.profiler
  timing_only: false      # use random weights and images for pretrained ones and missing folders; only the timing is valid
verdict:
  margin: 0.03            # times within this fraction of each other are `same`
  metric: accuracy        # the classifier's quality: accuracy, balanced_accuracy, macro_f1 or eval_loss
  accuracy_loss: 0.01     # the largest drop in accuracy, balanced accuracy or macro F1 that is still `kept`; 0.01 is one point
  tolerance: null         # the same for any metric, as in 0.02 or 2% of the reference's; null is accuracy_loss, or 5% for eval_loss
  target_accuracy: null   # also report the time and energy to reach this accuracy
  price_per_gpu_hour: null # also report the cost at this price
tracking:
  log_model: true         # log the best variant's model to MLflow
