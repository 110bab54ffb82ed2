// A segmentation head's output to a mask in the image's pixels. One module serves one head.
// `FrameBlock`, `MaskScratch` and the upper-case constants come from `kernels.py`.

const int CELLS = MAP_WIDTH * MAP_HEIGHT;

// Where in the map the centre of an image's column (or row) lies, as an offset along that axis.
// The same integers as `Placement.cells`.
__device__ int offset_of(const FrameBlock& frame, int index, int length, int flip, bool across) {
  const long long at = flip ? length - 1 - index : index;
  const long long start = across ? frame.left : frame.top;
  const long long placed = across ? frame.placed_width : frame.placed_height;
  const long long twice = (2 * at + 1) * placed + 2 * start * length;
  return across ? twice * MAP_WIDTH / (2LL * length * INPUT_WIDTH)
                : twice * MAP_HEIGHT / (2LL * length * INPUT_HEIGHT) * MAP_WIDTH;
}

extern "C" __global__ void classify(const FrameBlock* frame, const float* scores,
                                    MaskScratch* scratch) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index < frame->width)
    scratch->columns[index] =
        offset_of(*frame, index, frame->width, frame->flip_x, !frame->sideways);
  if (index < frame->height)
    scratch->rows[index] = offset_of(*frame, index, frame->height, frame->flip_y, frame->sideways);
  if (index >= CELLS) return;

  float best = scores[index];
  int label = 0, spoilt = !isfinite(best);
  for (int plane = 1; plane < PLANES; ++plane) {
    const float score = scores[(size_t)plane * CELLS + index];
    spoilt |= !isfinite(score);
    if (score > best) best = score, label = plane;
  }
  if (PLANES == 1 && !spoilt) {
    if (best >= 0 && best < CLASSES && best == floorf(best)) label = (int)best;
    else spoilt = UNKNOWN_CLASS;
  }
  if (spoilt) atomicOr(&scratch->spoilt, spoilt);
  scratch->classes[index] = label;
}

// `target` is in mapped memory, as is what it points to: the verdict, and then the mask. Each
// thread writes four pixels at once, since single bytes would crawl across PCIe.
extern "C" __global__ void paint(const FrameBlock* frame, MaskScratch* scratch,
                                 unsigned* const* target) {
  __shared__ unsigned* out;
  if (threadIdx.x == 0) out = *target;
  __syncthreads();
  const int width = frame->width, pixels = width * frame->height;
  const int first = blockIdx.x * blockDim.x + threadIdx.x;
  if (first == 0) {
    out[0] = scratch->spoilt;
    scratch->spoilt = 0;
  }
  for (int word = first; 4 * word < pixels; word += gridDim.x * blockDim.x) {
    int x = 4 * word % width, y = 4 * word / width;
    unsigned four = 0;
    for (int n = 0; n < 4 && 4 * word + n < pixels; ++n) {
      four |= (unsigned)scratch->classes[scratch->columns[x] + scratch->rows[y]] << 8 * n;
      if (++x == width) x = 0, ++y;
    }
    out[MASK_OFFSET / 4 + word] = four;
  }
}
