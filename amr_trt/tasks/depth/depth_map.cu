// A network's depth map to one in the image's pixels, bilinearly, straight into host memory.
// `MapBlock` and the upper-case constants come from `kernels.py`. `task.py` is the reference.

extern "C" __global__ void enlarge(const MapBlock* block, const float* cells, int* spoilt) {
  const MapBlock map = *block;
  const int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  for (int cell = first; cell < CELLS; cell += threads)
    if (!isfinite(cells[cell])) *spoilt = 1;  // The host clears it.
  for (int pixel = first; pixel < map.size[0] * map.size[1]; pixel += threads) {
    int before[2], after[2];
    float share[2];
    for (int axis = 0; axis < 2; ++axis) {
      const int at = axis ? pixel / map.size[0] : pixel % map.size[0], last = map.cells[axis] - 1;
      const float cell = (at + 0.5f - map.low[axis]) / map.step[axis] - 0.5f;
      const float place = fminf(fmaxf(cell, 0.f), last);
      before[axis] = map.start[axis] + (int)place * map.stride[axis];
      after[axis] = map.start[axis] + min((int)place + 1, last) * map.stride[axis];
      share[axis] = place - (int)place;
    }
    const float a = cells[before[1] + before[0]], b = cells[before[1] + after[0]];
    const float c = cells[after[1] + before[0]], d = cells[after[1] + after[0]];
    const float top = a + (b - a) * share[0], bottom = c + (d - c) * share[0];
    // To blend in a cell with no depth would invent an obstacle near the camera.
    const bool none = METRIC && fminf(fminf(a, b), fminf(c, d)) <= 0;
    ((float*)map.target)[pixel] = none ? __int_as_float(0x7fc00000) : top + (bottom - top) * share[1];
  }
}
