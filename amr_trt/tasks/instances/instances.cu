// The masks of the boxes that NMS kept: lay out their patches, fill them, and paint the image.
// The structs and the upper-case constants come from `kernels.py`. `head.py` is the reference.

__device__ int cell_before(const MapBlock& map, int axis, float place) {
  return (int)floorf((place - map.low[axis]) / map.step[axis] - 0.5f);
}

// One thread for each box. It adds up the earlier patches itself, and so waits for no other.
extern "C" __global__ void lay_out(const MapBlock* mapped, const Kept* kept, MapBlock* copy,
                                   Patches* patches, Answer* answer) {
  const MapBlock map = *mapped;
  const int index = blockIdx.x * blockDim.x + threadIdx.x, count = min(kept->count, MAX_INSTANCES);
  if (index == 0) {
    *copy = map;
    patches->count = count;
    patches->starts[0] = answer->spoilt = 0;
    if (!count) answer->cells = 0;
  }
  if (index >= count) return;
  int start = 0, first[2], size[2] = {0, 0};
  for (int box = 0; box <= index; ++box) {
    start += size[0] * size[1];
    for (int axis = 0; axis < 2; ++axis) {
      const float* corners = kept->boxes + 4 * box + axis;
      const int last = map.cells[axis] - 1;
      first[axis] = min(max(cell_before(map, axis, corners[0]), 0), last);
      size[axis] = min(max(cell_before(map, axis, ceilf(corners[2])) + 1, 0), last) + 1 - first[axis];
    }
  }
  const int end = patches->starts[index + 1] = start + size[0] * size[1];
  if (index == count - 1) answer->cells = end;
  answer->patches[index][0] = start;
  for (int axis = 0; axis < 2; ++axis) {
    patches->first[index][axis] = first[axis];
    patches->size[index][axis] = answer->patches[index][1 + axis] = size[axis];
    for (int far = 0; far < 2; ++far) {
      const int side = 2 * far + axis, edge = first[axis] + far * size[axis];
      patches->pixels[index][side] = (int)ceilf(kept->boxes[4 * index + side]);
      answer->extents[index][side] = map.low[axis] + edge * map.step[axis];
    }
  }
}

// One thread for each cell of each patch. The logits go to the host, and stay here for `paint`.
extern "C" __global__ void fill(const MapBlock* map, const Kept* kept, const Patches* patches,
                                const float* weights, const float* prototypes, short* logits,
                                short* host_logits, Answer* answer) {
  const int count = patches->count, cells = patches->starts[count];
  for (int cell = blockIdx.x * blockDim.x + threadIdx.x; cell < cells;
       cell += gridDim.x * blockDim.x) {
    int box = 0;
    for (int jump = 128; jump; jump /= 2)
      if (box + jump < count && patches->starts[box + jump] <= cell) box += jump;
    const int within = cell - patches->starts[box], width = patches->size[box][0];
    const int x = patches->first[box][0] + within % width;
    const int y = patches->first[box][1] + within / width;
    const float* under =
        prototypes + map->start[0] + x * map->stride[0] + map->start[1] + y * map->stride[1];
    const float* own = weights + (size_t)kept->rows[box] * WEIGHTS_STRIDE;
    float sum = 0;
#pragma unroll 32
    for (int plane = 0; plane < PLANES; ++plane)
      sum += own[(size_t)plane * WEIGHTS_STEP] * under[(size_t)plane * CELLS];
    if (!isfinite(sum)) answer->spoilt = 1;
    host_logits[cell] = logits[cell] =
        (short)fminf(fmaxf(rintf(sum * LOGIT_SCALE), -MAX_LOGIT), MAX_LOGIT);
  }
}

__device__ bool covers(const MapBlock& map, const Patches* patches, const short* logits, int box,
                       int x, int y) {
  const int* pixels = patches->pixels[box];
  if (x < pixels[0] || y < pixels[1] || x >= pixels[2] || y >= pixels[3]) return false;
  int before[2], after[2];
  float share[2];
  for (int axis = 0; axis < 2; ++axis) {
    const int last = patches->size[box][axis] - 1;
    const float cell = ((axis ? y : x) + 0.5f - map.low[axis]) / map.step[axis] - 0.5f;
    const float place = fminf(fmaxf(cell - patches->first[box][axis], 0.f), last);
    before[axis] = (int)place, after[axis] = min(before[axis] + 1, last);
    share[axis] = place - before[axis];
  }
  const short* above = logits + patches->starts[box] + before[1] * patches->size[box][0];
  const short* below = logits + patches->starts[box] + after[1] * patches->size[box][0];
  const float top = above[before[0]] + (above[after[0]] - above[before[0]]) * share[0];
  const float bottom = below[before[0]] + (below[after[0]] - below[before[0]]) * share[0];
  return top + (bottom - top) * share[1] > 0;
}

// Each thread writes four pixels at once, since single bytes would crawl across PCIe.
extern "C" __global__ void paint(const MapBlock* block, const Patches* patches,
                                 const short* logits) {
  const MapBlock map = *block;
  const int width = map.size[0], pixels = width * map.size[1], count = patches->count;
  for (int word = blockIdx.x * blockDim.x + threadIdx.x; 4 * word < pixels;
       word += gridDim.x * blockDim.x) {
    int x = 4 * word % width, y = 4 * word / width;
    unsigned four = 0;
    for (int n = 0; n < 4; ++n) {
      int box = 0;
      while (box < count && !covers(map, patches, logits, box, x, y)) ++box;
      if (box < count) four |= (unsigned)(box + 1) << 8 * n;
      if (++x == width) x = 0, ++y;
    }
    ((unsigned*)map.target)[word] = four;
  }
}
