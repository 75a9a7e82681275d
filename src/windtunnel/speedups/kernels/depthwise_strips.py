"""The kernels of `depthwise`. Each thread walks down a strip of columns of one image, for one or two channels.

It keeps the filter and the unfinished rows in registers, so it loads each value once and uses it up to 49 times.
Triton can't slice a tensor, so a row is a tuple with one tensor for each column, and the loops over it are unrolled.
"""

# ruff: noqa: RUF005  # Triton can join tuples, but can't unpack one into another.

import triton
import triton.language as tl

_SIZES = ("images", "groups", "height", "width", "out_height", "out_width", "strips", "chunk", "first_tap", "tap_step")


@triton.jit
def _own_strip(images: tl.tensor, strips: tl.tensor, channels: tl.tensor, BLOCK: tl.constexpr) -> tl.tuple:
    """Each thread's image, strip and channel. Those past the end repeat the last image, and must store nothing."""
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    image = index // channels // strips
    return tl.minimum(image, images - 1), index // channels % strips, index % channels, image < images


@triton.jit
def _zeros(like: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    row: tl.tuple = ()
    for _ in tl.static_range(COUNT):
        row += (tl.zeros(like.shape, tl.float32),)
    return row


@triton.jit
def _load_row(tensor: tl.tensor, strip: tl.tuple, y: tl.tensor, wanted: tl.tensor, COUNT: tl.constexpr) -> tl.tuple:
    """A strip is the offset and the number of its first column, and the tensor's height, width and channels."""
    start, left, height, width, channels = strip
    first = tensor + (start + y * width * channels)
    reach = tl.where(wanted & (y >= 0) & (y < height), width, 0).to(tl.uint32)  # a column left of 0 wraps past it
    row: tl.tuple = ()
    for x in tl.static_range(COUNT):
        row += (tl.load(first + x * channels, (left + x).to(tl.uint32) < reach, 0.0).to(tl.float32),)
    return row


@triton.jit
def _load_rows(
    tensor: tl.tensor, strip: tl.tuple, step: tl.tensor, wanted: tl.tensor, ROWS: tl.constexpr, COUNT: tl.constexpr
) -> tl.tuple:
    rows: tl.tuple = ()
    for y in tl.static_range(ROWS):
        rows += (_load_row(tensor, strip, step * ROWS + y, wanted, COUNT),)
    return rows


@triton.jit
def _store_row(tensor: tl.tensor, strip: tl.tuple, y: tl.tensor, wanted: tl.tensor, row: tl.tuple) -> None:
    start, left, height, width, channels = strip
    first = tensor + (start + y * width * channels)
    reach = tl.where(wanted & (y < height), width - left, 0)
    for x in tl.static_range(len(row)):
        tl.store(first + x * channels, row[x], x < reach)


@triton.jit
def _strip(
    image: tl.tensor, left: tl.tensor, channel: tl.tensor, height: tl.tensor, width: tl.tensor, channels: tl.tensor
) -> tl.tuple:
    return (image * height * width + left) * channels + channel, left, height, width, channels


@triton.jit
def _filtered(sums: tl.tuple, row: tl.tuple, taps: tl.tuple, DOWN: tl.constexpr, UP: tl.constexpr) -> tl.tuple:
    """Add one row of the input, under one row of the filter, to one row of sums."""
    SHIFT: tl.constexpr = len(taps) // 2 % UP
    result: tl.tuple = ()
    for x in tl.static_range(len(sums)):
        total = sums[x]
        for tap in tl.static_range((x * DOWN + SHIFT) % UP, len(taps), UP):
            total = tl.fma(row[(x * DOWN + tap - SHIFT) // UP], taps[tap], total)
        result += (total,)
    return result


@triton.jit(do_not_specialize=_SIZES)
def convolve(
    source: tl.tensor,
    filters: tl.tensor,
    biases: tl.tensor,
    output: tl.tensor,
    images: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    strips: tl.tensor,
    chunk: tl.tensor,
    first_tap: tl.tensor,
    tap_step: tl.tensor,
    SIZE: tl.constexpr,
    DOWN: tl.constexpr,
    UP: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each step reads DOWN rows and finishes UP rows. A program writes the output's rows of one `chunk`.

    The forward pass has its stride in DOWN. The input's gradient has it in UP, and reads the taps backwards.
    """
    PAD: tl.constexpr = SIZE // 2
    BEHIND: tl.constexpr = PAD // DOWN  # the rows above and below a step's own that its input reaches
    AHEAD: tl.constexpr = (DOWN - 1 + PAD) // DOWN
    OPEN: tl.constexpr = BEHIND + AHEAD + 1
    LOADED: tl.constexpr = ((COLUMNS * UP - 1) * DOWN + PAD) // UP + PAD // UP + 1
    channels = groups * GROUP
    image, strip, channel, real = _own_strip(images, strips, channels, BLOCK)
    read = _strip(image, strip * (COLUMNS * DOWN) - PAD // UP, channel, height, width, channels)
    written = _strip(image, strip * (COLUMNS * UP), channel, out_height, out_width, channels)
    top = tl.program_id(1) * chunk
    bottom = tl.minimum(top + chunk, out_height)
    first = tl.maximum(top - AHEAD + UP - 1, 0) // UP
    end = tl.minimum(tl.cdiv(bottom + BEHIND, UP), tl.cdiv(height, DOWN))

    rows = _load_rows(source, read, first, True, DOWN, LOADED)
    taps: tl.tuple = ()
    for y in tl.static_range(SIZE):
        line: tl.tuple = ()
        for x in tl.static_range(SIZE):
            line += (tl.load(filters + (first_tap + (y * SIZE + x) * tap_step) * channels + channel),)
        taps += (line,)
    empty = _zeros(channel, COLUMNS * UP)
    if biases is not None:
        bias = tl.load(biases + channel)
        empty = [zero + bias for zero in empty]
    unfinished: tl.tuple = ()
    for _ in tl.static_range(OPEN - UP):
        unfinished += (empty,)

    for step in range(first, end):
        following = _load_rows(source, read, step + 1, step + 1 < end, DOWN, LOADED)  # the arithmetic hides the wait
        sums: tl.tuple = ()
        for at in tl.static_range(OPEN):
            total = (unfinished + (empty, empty))[at]
            for down in tl.static_range(DOWN):
                if down + PAD >= (at - BEHIND) * DOWN and down + PAD - SIZE < (at - BEHIND) * DOWN:
                    total = _filtered(total, rows[down], taps[down + PAD - (at - BEHIND) * DOWN], DOWN, UP)
            sums += (total,)
        for up in tl.static_range(UP):
            row = step * UP - BEHIND + up
            _store_row(output, written, row, real & (row >= top) & (row < bottom), sums[up])
        rows, unfinished = following, sums[UP:]

    for at in tl.static_range(BEHIND):  # at the image's lower edge, no more input reaches these
        last = end * UP - BEHIND + at
        _store_row(output, written, last, real & (last >= top) & (last < bottom), unfinished[at])


@triton.jit
def _correlated(sums: tl.tuple, row: tl.tuple, gradients: tl.tuple, STRIDE: tl.constexpr) -> tl.tuple:
    """Add the products of one row of the input and one of the output's gradient to one row of the filter's."""
    result: tl.tuple = ()
    for tap in tl.static_range(len(sums)):
        total = sums[tap]
        for x in tl.static_range(len(gradients)):
            total = tl.fma(row[x * STRIDE + tap], gradients[x], total)
        result += (total,)
    return result


@triton.jit(do_not_specialize=_SIZES)
def sum_filter_gradients(
    source: tl.tensor,
    grad_output: tl.tensor,
    sums: tl.tensor,
    images: tl.tensor,
    groups: tl.tensor,
    height: tl.tensor,
    width: tl.tensor,
    out_height: tl.tensor,
    out_width: tl.tensor,
    strips: tl.tensor,
    chunk: tl.tensor,
    SIZE: tl.constexpr,
    STRIDE: tl.constexpr,
    COLUMNS: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Each thread's share of the taps' gradients, and after them that of the bias's."""
    PAD: tl.constexpr = SIZE // 2
    BEHIND: tl.constexpr = PAD // STRIDE
    AHEAD: tl.constexpr = (STRIDE - 1 + PAD) // STRIDE
    LOADED: tl.constexpr = (COLUMNS - 1) * STRIDE + SIZE
    channels = groups * GROUP
    image, strip, channel, real = _own_strip(images, strips, channels, BLOCK)
    read = _strip(image, strip * (COLUMNS * STRIDE) - PAD, channel, height, width, channels)
    arriving = _strip(image, strip * COLUMNS, channel, out_height, out_width, channels)
    first = tl.program_id(1) * chunk
    end = tl.minimum(first + chunk, out_height)

    rows = _load_rows(source, read, first, True, STRIDE, LOADED)
    gradients: tl.tuple = ()
    for at in tl.static_range(BEHIND + AHEAD + 1):
        gradients += _load_rows(grad_output, arriving, first - BEHIND + at, True, 1, COLUMNS)
    of_taps: tl.tuple = ()
    for _ in tl.static_range(SIZE):
        of_taps += (_zeros(channel, SIZE),)
    of_bias = tl.zeros((BLOCK,), tl.float32)

    for step in range(first, end):
        following = _load_rows(source, read, step + 1, step + 1 < end, STRIDE, LOADED)
        newest = _load_rows(grad_output, arriving, step + 1 + AHEAD, step + 1 < end, 1, COLUMNS)
        updated: tl.tuple = ()
        for y in tl.static_range(SIZE):
            row = rows[(y + PAD) % STRIDE]
            updated += (
                _correlated(of_taps[y], row, gradients[BEHIND + ((y + PAD) % STRIDE + PAD - y) // STRIDE], STRIDE),
            )
        for x in tl.static_range(COLUMNS):
            of_bias += gradients[BEHIND][x]
        rows, gradients, of_taps = following, gradients[1:] + newest, updated

    part = (tl.program_id(1) * images + image) * strips + strip
    own = sums + (part * (SIZE * SIZE + 1) * channels + channel)
    for y in tl.static_range(SIZE):
        for x in tl.static_range(SIZE):
            tl.store(own + (y * SIZE + x) * channels, of_taps[y][x], real)
    tl.store(own + SIZE * SIZE * channels, of_bias, real)
