// Any camera layout to the network's input.
// `FrameBlock` and the upper-case constants come from `input.py`.

typedef unsigned char byte;
struct Bgr { int b, g, r; };
struct Frame : FrameBlock { const byte* pixels; };
const int WORD = sizeof(uint4), LINE = 128, IN_FLIGHT = 4;

__device__ int clamp(int value, int low, int high) { return min(max(value, low), high); }
__device__ int level(float value) { return clamp((int)rintf(value), 0, 255); }

// BT.601, limited range, as OpenCV and so cv_bridge read it.
__device__ Bgr from_yuv(int y, int u, int v) {
  const float luma = 1.164f * max(y - 16, 0), cb = u - 128, cr = v - 128;
  return {level(luma + 2.018f * cb), level(luma - 0.391f * cb - 0.813f * cr),
          level(luma + 1.596f * cr)};
}

// A row's samples as levels from 0 to 255. With `WIDE`, each has two bytes.
template <bool WIDE> struct Row {
  const Frame& frame;
  const byte* bytes;
  __device__ Row(const Frame& frame, int y) : frame(frame), bytes(frame.pixels + y * frame.step) {}
  __device__ int operator[](int at) const {
    if (!WIDE) return bytes[at];
    const int low = bytes[2 * at + frame.big_endian], high = bytes[2 * at + 1 - frame.big_endian];
    return (min(high * 256 + low, frame.white) * 255 + frame.white / 2) / frame.white;
  }
};

// Bilinear demosaicing. A border pixel repeats its inner neighbour.
template <bool WIDE> __device__ Bgr from_bayer(const Frame& frame, int x, int y) {
  x = clamp(x, 1, frame.width - 2);
  y = clamp(y, 1, frame.height - 2);
  const Row<WIDE> up(frame, y - 1), row(frame, y), down(frame, y + 1);
  const int red = frame.layout - BAYER_RGGB;  // Where red lies in the 2x2 tile, row by row.
  const bool red_column = (x & 1) == (red & 1), red_row = (y & 1) == (red >> 1);
  const int own = row[x], across = row[x - 1] + row[x + 1], along = up[x] + down[x];
  if (red_column != red_row) {
    const int beside = (across + 1) >> 1, above = (along + 1) >> 1;
    return red_row ? Bgr{above, own, beside} : Bgr{beside, own, above};
  }
  const int green = (across + along + 2) >> 2;
  const int diagonal = (up[x - 1] + up[x + 1] + down[x - 1] + down[x + 1] + 2) >> 2;
  return red_row ? Bgr{diagonal, green, own} : Bgr{own, green, diagonal};
}

template <bool WIDE> __device__ Bgr read(const Frame& frame, int x, int y) {
  const Row<WIDE> row(frame, y);
  switch (frame.layout) {
    case BGR: return {row[3 * x], row[3 * x + 1], row[3 * x + 2]};
    case RGB: return {row[3 * x + 2], row[3 * x + 1], row[3 * x]};
    case BGRA: return {row[4 * x], row[4 * x + 1], row[4 * x + 2]};
    case RGBA: return {row[4 * x + 2], row[4 * x + 1], row[4 * x]};
    case MONO8: return {row[x], row[x], row[x]};
    case YUYV:
    case UYVY: {
      const int luma_first = frame.layout == YUYV;
      const byte* u = row.bytes + 2 * (x & ~1) + luma_first;
      // An odd last pixel has no V of its own, so it takes its neighbour's.
      return from_yuv(row[2 * x + 1 - luma_first], u[0], (x | 1) < frame.width ? u[2] : u[-2]);
    }
    case NV12:
    case NV21:
    case NV24: {
      const int halved = frame.layout != NV24;
      const byte* pair = frame.pixels + frame.height * frame.step +
                         (y >> halved) * frame.chroma_step + 2 * (x >> halved);
      const int v_first = frame.layout == NV21;
      return from_yuv(row[x], pair[v_first], pair[1 - v_first]);
    }
    default: return from_bayer<WIDE>(frame, x, y);
  }
}

__device__ Bgr pixel(const Frame& frame, int x, int y) {
  return frame.wide ? read<true>(frame, x, y) : read<false>(frame, x, y);
}

struct Taps { int near, far; float weight; };

// Exact integers, because only the rows that `Placement.sampled_rows` predicts are fetched.
__device__ Taps taps(int index, int placed, int length, int flip) {
  const int position = max((2 * index + 1) * length - placed, 0), unit = 2 * placed;
  const int near = position / unit, far = min(near + 1, length - 1);
  const float weight = (float)(position % unit) / unit;
  return flip ? Taps{length - 1 - near, length - 1 - far, weight} : Taps{near, far, weight};
}

__device__ int blend(int a, int b, int c, int d, float across, float down) {
  const float top = a + (b - a) * across, bottom = c + (d - c) * across;
  return level(top + (bottom - top) * down);
}

// As `taps`, for a cubic resize with Pillow's kernel. Past the border, a pixel repeats.
struct CubicTaps {
  int at[4];
  float weight[4];
  __device__ CubicTaps(int index, int placed, int length, int flip) {
    const int position = (2 * index + 1) * length + placed, unit = 2 * placed;  // One pixel on.
    const float sharpness = -0.5f, past = (float)(position % unit) / unit;
    for (int n = 0; n < 4; ++n) {
      const int own = clamp(position / unit + n - 2, 0, length - 1);
      const float d = fabsf(past + 1 - n);
      at[n] = flip ? length - 1 - own : own;
      weight[n] = n == 1 || n == 2 ? ((sharpness + 2) * d - (sharpness + 3)) * d * d + 1
                                   : sharpness * (((d - 5) * d + 8) * d - 4);
    }
  }
};

__device__ Bgr cubic(const Frame& frame, int u, int v) {
  const bool turned = frame.sideways;
  const int across = frame.placed_width, down = frame.placed_height;
  const CubicTaps x(turned ? v : u, turned ? down : across, frame.width, frame.flip_x);
  const CubicTaps y(turned ? u : v, turned ? across : down, frame.height, frame.flip_y);
  float b = 0, g = 0, r = 0;
  for (int n = 0; n < 16; ++n) {
    const Bgr one = pixel(frame, x.at[n % 4], y.at[n / 4]);
    const float weight = x.weight[n % 4] * y.weight[n / 4];
    b += weight * one.b, g += weight * one.g, r += weight * one.r;
  }
  return {level(b), level(g), level(r)};
}

__device__ void fill(const Frame& frame, int index, float* input) {
  const int plane = INPUT_WIDTH * INPUT_HEIGHT;
  if (index >= plane) return;
  const int u = index % INPUT_WIDTH - frame.left, v = index / INPUT_WIDTH - frame.top;
  Bgr colour = {PAD, PAD, PAD};
  const bool inside = u >= 0 && u < frame.placed_width && v >= 0 && v < frame.placed_height;
  if (inside && CUBIC) {
    colour = cubic(frame, u, v);
  } else if (inside) {
    const Taps x = frame.sideways ? taps(v, frame.placed_height, frame.width, frame.flip_x)
                                  : taps(u, frame.placed_width, frame.width, frame.flip_x);
    const Taps y = frame.sideways ? taps(u, frame.placed_width, frame.height, frame.flip_y)
                                  : taps(v, frame.placed_height, frame.height, frame.flip_y);
    const Bgr a = pixel(frame, x.near, y.near), b = pixel(frame, x.far, y.near);
    const Bgr c = pixel(frame, x.near, y.far), d = pixel(frame, x.far, y.far);
    colour = {blend(a.b, b.b, c.b, d.b, x.weight, y.weight),
              blend(a.g, b.g, c.g, d.g, x.weight, y.weight),
              blend(a.r, b.r, c.r, d.r, x.weight, y.weight)};
  }
  input[index] = (RED_FIRST ? colour.r : colour.b) * GAIN_0 + OFFSET_0;
  input[plane + index] = colour.g * GAIN_1 + OFFSET_1;
  input[2 * plane + index] = (RED_FIRST ? colour.b : colour.r) * GAIN_2 + OFFSET_2;
}

// No GPU caches mapped memory well, and Orin's not at all. So each row that the resize will read
// is first copied to device memory, once and in whole words. The rows' offsets follow the block.
// `pixels` changes with most frames, so it is in mapped memory, where setting it needs no upload.
extern "C" __global__ void fetch(FrameBlock* block, const unsigned long long* pixels) {
  __shared__ unsigned long long address;
  if (threadIdx.x == 0) address = *pixels;
  __syncthreads();
  const int skew = address % LINE, step = block->step;
  const uint4* from = (const uint4*)(address - skew);
  uint4* to = (uint4*)block->copy;
  const int* starts = (const int*)(block + 1);
  // A row's threads start on a line, and those before or after its bytes do nothing.
  const int per_row = (step / LINE + 2) * (LINE / WORD), total = block->rows * per_row;
  const int first = blockIdx.x * blockDim.x + threadIdx.x, threads = gridDim.x * blockDim.x;
  if (first == 0) block->skew = skew;
  for (int index = first; index < total; index += IN_FLIGHT * threads) {
    int at[IN_FLIGHT];
    uint4 words[IN_FLIGHT];
    for (int n = 0; n < IN_FLIGHT; ++n) {
      const int own = index + n * threads;
      at[n] = -1;
      if (own >= total) continue;
      const int start = starts[own / per_row] + skew;
      const int word = start / LINE * (LINE / WORD) + own % per_row;
      if (word >= start / WORD && word * WORD < start + step) words[n] = from[at[n] = word];
    }
    for (int n = 0; n < IN_FLIGHT; ++n)
      if (at[n] >= 0) to[at[n]] = words[n];
  }
}

extern "C" __global__ void preprocess(const FrameBlock* block, float* input) {
  Frame frame;
  static_cast<FrameBlock&>(frame) = *block;
  frame.pixels = (const byte*)frame.copy + frame.skew;
  fill(frame, blockIdx.x * blockDim.x + threadIdx.x, input);
}
