// A network's outputs to detections: decode, rank, select.
// The structs and the upper-case constants come from `kernels.py`.

#define WARP 32
#define ALL_LANES 0xffffffffu
#define LOWEST -3.402823466e38f

__device__ float unit_clamp(float value) { return fminf(fmaxf(value, 0.f), 1.f); }

__device__ float4 to_image(const FrameBlock& frame, float4 box) {
  const float u1 = unit_clamp((box.x - frame.left) / frame.placed_width);
  const float u2 = unit_clamp((box.z - frame.left) / frame.placed_width);
  const float v1 = unit_clamp((box.y - frame.top) / frame.placed_height);
  const float v2 = unit_clamp((box.w - frame.top) / frame.placed_height);
  float4 unit = frame.sideways ? make_float4(v1, u1, v2, u2) : make_float4(u1, v1, u2, v2);
  if (frame.flip_x) unit = make_float4(1 - unit.z, unit.y, 1 - unit.x, unit.w);
  if (frame.flip_y) unit = make_float4(unit.x, 1 - unit.w, unit.z, 1 - unit.y);
  return make_float4(unit.x * frame.width, unit.y * frame.height, unit.z * frame.width,
                     unit.w * frame.height);
}

__device__ float4 box_of(const Scratch* scratch, int row) {
  const float* box = scratch->boxes + 4 * row;
  return make_float4(box[0], box[1], box[2], box[3]);
}

__device__ bool are_fractions(float a, float b) {
  return fmaxf(fabsf(a), fabsf(b)) <= MAX_FRACTION;
}

// Whether rows from all through the output have positions from 0 to 1: see `head.py`.
__device__ bool positions_are_fractions(const float* boxes) {
  bool all = true;
#pragma unroll
  for (long long sample = 0; sample < SAMPLED_ROWS; ++sample) {
    const float* box = boxes + sample * ROWS / SAMPLED_ROWS * BOXES_STRIDE;
    all &= are_fractions(box[0], box[BOXES_STEP]);
  }
  return all;
}

// One warp per row. Each candidate gets a key that sorts by score, and then by earlier row, so the
// order in which warps finish cannot change the result. A STRIDE leads to the next row, and is 0
// for what the model lacks; a STEP leads to the next column.
extern "C" __global__ void decode(const FrameBlock* frame, const float* boxes, const float* scores,
                                  const float* objectness, const float* class_ids,
                                  const float* grid, Scratch* scratch) {
  const int row = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
  if (row >= frame->rows) return;
  scores += row * SCORES_STRIDE;
  boxes += row * BOXES_STRIDE;

  float score = LOWEST;
  int label = CLASSES;
  bool finite = lane >= 4 || isfinite(boxes[lane * BOXES_STEP]);
  for (int column = lane; column < SCORE_COLUMNS; column += WARP) {
    const float value = scores[column * SCORES_STEP];
    finite &= isfinite(value);
    if (column < CLASSES && (value > score || label == CLASSES)) score = value, label = column;
  }
  for (int distance = WARP / 2; distance; distance /= 2) {
    const float other = __shfl_xor_sync(ALL_LANES, score, distance);
    const int other_label = __shfl_xor_sync(ALL_LANES, label, distance);
    if (other > score || (other == score && other_label < label)) score = other, label = other_label;
  }
  if (SOFTMAX) {
    const float peak = fmaxf(score, scores[(SCORE_COLUMNS - 1) * SCORES_STEP]);
    float sum = 0;
    for (int column = lane; column <= CLASSES; column += WARP)
      sum += expf(scores[column * SCORES_STEP] - peak);
    for (int distance = WARP / 2; distance; distance /= 2)
      sum += __shfl_xor_sync(ALL_LANES, sum, distance);
    score = expf(score - peak) / sum;
  }
  if (SIGMOID) score = 1 / (1 + expf(-score));
  const float named = CLASS_IDS_STRIDE ? class_ids[row * CLASS_IDS_STRIDE] : 0.f;
  finite &= isfinite(named);
  if (OBJECTNESS_STRIDE) {
    const float value = objectness[row * OBJECTNESS_STRIDE];
    finite &= isfinite(value);
    score *= value;
  }
  finite = __all_sync(ALL_LANES, finite);
  if (lane) return;
  if (!finite) {
    atomicOr(&scratch->not_finite, 1);
    return;
  }
  if (!(score > frame->score)) return;
  if (CLASS_IDS_STRIDE) {
    if (named < 0 || named >= CLASSES || named != floorf(named)) {
      atomicOr(&scratch->not_finite, UNKNOWN_CLASS);
      return;
    }
    label = (int)named;
  }
  const float* thresholds = (const float*)(frame + 1);
  if (!(score > thresholds[label])) return;

  float x = boxes[0], y = boxes[BOXES_STEP];
  float width = boxes[2 * BOXES_STEP], height = boxes[3 * BOXES_STEP];  // Or the far corner.
  float scale_x = BOX_SCALE_X, scale_y = BOX_SCALE_Y;
  const bool fractions = are_fractions(x, y) && are_fractions(width, height);
  const bool decoded = fminf(fmaxf(x, y), fmaxf(width, height)) > MAX_LOG_SIZE;
  if (GRID ? decoded : EXPECTS_FRACTIONS && !fractions) {
    atomicOr(&scratch->not_finite, NOT_FRACTIONS);
    return;
  }
  if (EXPECTS_PIXELS && fractions && positions_are_fractions(boxes - row * BOXES_STRIDE))
    scale_x = INPUT_WIDTH, scale_y = INPUT_HEIGHT;
  if (GRID) {
    x += grid[3 * row], y += grid[3 * row + 1];
    width = expf(fminf(width, MAX_LOG_SIZE)), height = expf(fminf(height, MAX_LOG_SIZE));
    scale_x *= grid[3 * row + 2], scale_y *= grid[3 * row + 2];
  }
  x *= scale_x, y *= scale_y;
  const float half_x = fmaxf(width, 0.f) * scale_x / 2, half_y = fmaxf(height, 0.f) * scale_y / 2;
  const float4 box = CORNERS
                         ? make_float4(x, y, fmaxf(x, width * scale_x), fmaxf(y, height * scale_y))
                         : make_float4(x - half_x, y - half_y, x + half_x, y + half_y);
  const float4 seen = to_image(*frame, box);
  if (!(seen.z > seen.x && seen.w > seen.y)) return;  // Wholly in the padding.

  float* stored = scratch->boxes + 4 * row;
  stored[0] = box.x, stored[1] = box.y, stored[2] = box.z, stored[3] = box.w;
  scratch->scores[row] = score;
  scratch->labels[row] = label;
  scratch->keys[atomicAdd(&scratch->count, 1)] =
      (unsigned long long)__float_as_uint(score) << 32 | (unsigned)~row;
}

// One warp per candidate counts the better ones: a sort with no passes to wait between.
extern "C" __global__ void rank_candidates(Scratch* scratch) {
  const int index = (blockIdx.x * blockDim.x + threadIdx.x) / WARP, lane = threadIdx.x % WARP;
  const int count = scratch->count;
  if (index >= count) return;
  const unsigned long long key = scratch->keys[index];
  int better = 0;
  for (int other = lane; other < count; other += WARP) better += scratch->keys[other] > key;
  for (int distance = WARP / 2; distance; distance /= 2)
    better += __shfl_xor_sync(ALL_LANES, better, distance);
  if (lane == 0 && better < MAX_CANDIDATES) scratch->order[better] = ~(unsigned)key;
}

__device__ bool overlap(float4 a, float4 b, float iou) {
  const float shared = fmaxf(fminf(a.z, b.z) - fmaxf(a.x, b.x), 0.f) *
                       fmaxf(fminf(a.w, b.w) - fmaxf(a.y, b.y), 0.f);
  return shared > iou * ((a.z - a.x) * (a.w - a.y) + (b.z - b.x) * (b.w - b.y) - shared);
}

// One block: greedy NMS within each class, then the survivors in image pixels.
extern "C" __global__ void select_best(const FrameBlock* frame, Scratch* scratch,
                                       ResultBlock* result, Kept* chosen) {
  __shared__ float4 boxes[MAX_CANDIDATES];
  __shared__ int labels[MAX_CANDIDATES];
  __shared__ bool suppressed[MAX_CANDIDATES];
  __shared__ int kept_rank[MAX_DETECTIONS];
  const int found = scratch->count, count = min(found, MAX_CANDIDATES);
  const float iou = frame->iou;
  for (int rank = threadIdx.x; rank < count; rank += blockDim.x) {
    const int row = scratch->order[rank];
    boxes[rank] = box_of(scratch, row);
    labels[rank] = scratch->labels[row];
    suppressed[rank] = false;
  }
  __syncthreads();

  // Every thread takes the same path: a flag changes only before the barrier of a better box.
  int kept = 0;
  bool truncated = found > MAX_CANDIDATES;
  for (int best = 0; best < count; ++best) {
    if (suppressed[best]) continue;
    if (kept == MAX_DETECTIONS) {
      truncated = true;
      break;
    }
    if (threadIdx.x == 0) kept_rank[kept] = best;
    ++kept;
    if (!NMS) continue;
    for (int rank = best + 1 + threadIdx.x; rank < count; rank += blockDim.x)
      if (labels[rank] == labels[best] && overlap(boxes[best], boxes[rank], iou))
        suppressed[rank] = true;
    __syncthreads();
  }
  __syncthreads();

  for (int index = threadIdx.x; index < kept; index += blockDim.x) {
    const int rank = kept_rank[index];
    const float4 box = to_image(*frame, boxes[rank]);
    float* out = result->rows + 6 * index;
    out[0] = box.x, out[1] = box.y, out[2] = box.z, out[3] = box.w;
    out[4] = scratch->scores[scratch->order[rank]], out[5] = labels[rank];
    float* copy = chosen->boxes + 4 * index;
    copy[0] = box.x, copy[1] = box.y, copy[2] = box.z, copy[3] = box.w;
    chosen->rows[index] = scratch->order[rank];
  }
  if (threadIdx.x == 0) {
    result->count = chosen->count = kept;
    result->truncated = truncated;
    result->not_finite = scratch->not_finite;
    scratch->count = scratch->not_finite = 0;  // Ready for the slot's next frame.
  }
}
