// Compares each patch's embedding with each prompt's, and writes the table that `decode.cu` reads.
// The struct and the upper-case constants come from `prompted.py`.

#define WARP 32

__device__ float warp_sum(float value) {
  for (int distance = WARP / 2; distance; distance /= 2)
    value += __shfl_xor_sync(0xffffffffu, value, distance);
  return value;
}

// One warp per patch. The prompts' vectors follow their block. A NaN anywhere reaches the table.
extern "C" __global__ void match_prompts(const PromptBlock* prompts, const float* embeddings,
                                         const float* shifts, const float* scales,
                                         const float* boxes, float* table) {
  const int patch = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
  if (patch >= PATCHES) return;
  const float* own = embeddings + patch * WIDTH;
  float squares = 0;
  for (int i = lane; i < WIDTH; i += WARP) squares += own[i] * own[i];
  const float length = sqrtf(warp_sum(squares)) + EPSILON;

  for (int prompt = 0; prompt < prompts->count; ++prompt) {
    const float* vector = (const float*)(prompts + 1) + prompt * WIDTH;
    float product = 0;
    for (int i = lane; i < WIDTH; i += WARP) product += own[i] * vector[i];
    const float logit = (warp_sum(product) / length + shifts[patch]) * scales[patch];
    float* row = table + 6 * (prompt * PATCHES + patch);
    if (lane < 4) row[lane] = boxes[4 * patch + lane];
    if (lane == 4) row[4] = logit, row[5] = prompts->classes[prompt];
  }
}
