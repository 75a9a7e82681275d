# windtunnel run -S study=benchmarks/studies/kernels.yaml -S repeats=8 -S measure.profile=false -S measure.warm_up=false
question: Do the fused kernels keep the accuracy of PyTorch's own layers?
notes:
  - >-
    The networks are small, so that many seeds take little time. Between them they run every kind of layer's kernel,
    except that for the sprint recipes' convolution with a max-pool.
  - The target is `kept` for each. The trials are too short for their times to mean much.
base:
  data.name: cifar10
  train: {epochs: 5, batch_size: 250, compile: false, cudnn_benchmark: false}
  optim: {name: adamw, lr: 0.002, weight_decay: 0.05}
  launch.processes: 1
variants:
  # A 7 x 7 stem, BatchNorm with a max-pool, and the end of a bottleneck block.
  resnet:
    model: {name: timm/resnet26, stem: original}
  # A convolution's bias with its ReLU, before a max-pool and before a concatenation.
  squeezenet:
    model: {name: squeezenet1_1, stem: original}
    optim.lr: 0.001
  # Concatenation with the BatchNorm after it, and average pooling.
  densenet:
    model: {name: timm/densenet121, stem: original, args: {block_config: [4, 6, 8]}}
  # timm's BatchNormAct2d, depthwise convolutions, squeeze-and-excitation and stochastic depth.
  efficientnet:
    model: {name: timm/tinynet_e, stem: original, args: {drop_path_rate: 0.1}}
    data.image_size: 64
  # LayerNorm with its residual, layer scale, attention, the MLP and the patch embedding.
  vit:
    model: {name: timm/vit_tiny_patch16_224, args: {patch_size: 4, depth: 4, init_values: 0.5}}
    optim.lr: 0.001
  # 7 x 7 depthwise convolutions, and LayerNorm over channels.
  convnext:
    model: {name: timm/convnext_tiny, args: {patch_size: 2, depths: [1, 1, 2, 1], dims: [64, 128, 256, 512]}}
  # A convolution's bias that BatchNorm cancels.
  vgg:
    model.name: benchmarks/studies/networks.py:small_vgg
  # nn.MultiheadAttention.
  torchvision-vit:
    model.name: benchmarks/studies/networks.py:small_vit
    optim.lr: 0.001
grid: {train.fused_kernels: [false, true]}
within: [variant]
