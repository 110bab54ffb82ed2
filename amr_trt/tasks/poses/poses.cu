// The keypoints of the boxes that NMS kept, in image pixels. One thread reads one keypoint.
// The structs and the upper-case constants come from `kernels.py`.

extern "C" __global__ void gather(const Placement* frame, const Kept* kept, const float* table,
                                  float* points) {
  const int index = blockIdx.x * blockDim.x + threadIdx.x;
  if (index >= kept->count * KEYPOINTS) return;
  const float* row = table + (size_t)kept->rows[index / KEYPOINTS] * STRIDE;
  const float* given = row + (size_t)(FIRST + index % KEYPOINTS * NUMBERS) * STEP;
  bool fractions = true;
  for (int side = 0; side < 4; ++side) fractions &= fabsf(row[side * STEP]) <= MAX_FRACTION;
  const float x = given[0] * (fractions ? INPUT_WIDTH : 1);
  const float y = given[STEP] * (fractions ? INPUT_HEIGHT : 1);
  const float confidence = NUMBERS > 2 ? given[2 * STEP] : 1.f;
  const float u = fminf(fmaxf((x - frame->left) / frame->placed_width, 0.f), 1.f);
  const float v = fminf(fmaxf((y - frame->top) / frame->placed_height, 0.f), 1.f);
  const float across = frame->sideways ? v : u, down = frame->sideways ? u : v;
  float* out = points + 1 + 3 * index;
  out[0] = (frame->flip_x ? 1 - across : across) * frame->width;
  out[1] = (frame->flip_y ? 1 - down : down) * frame->height;
  out[2] = confidence;
  // The first number spoils the frame, and the host clears it.
  if (!(isfinite(x) && isfinite(y) && isfinite(confidence))) points[0] = 1;
}
