// A SIMD vector of `kLanes` floats, which uses the vector extensions of GCC and Clang, and its activation functions.

typedef float Vector __attribute__((vector_size(4 * kLanes)));
typedef std::uint32_t Bits __attribute__((vector_size(4 * kLanes)));

inline Vector load(const float* from) {
  Vector vector;
  __builtin_memcpy(&vector, from, sizeof vector);
  return vector;
}

inline void store(float* to, Vector vector) { __builtin_memcpy(to, &vector, sizeof vector); }

inline Vector filled(float value) { return value - Vector{}; }

// Copies exactly `count` >= 1 floats, in pieces that may overlap. For short rows this is faster than calling memcpy.
[[gnu::always_inline]] inline void copy(const float* from, Index count, float* to) {
  if (count >= kLanes) {
    for (Index at = 0; at + kLanes < count; at += kLanes) store(to + at, load(from + at));
    store(to + count - kLanes, load(from + count - kLanes));
  } else if (count >= 4) {
    for (Index at = 0; at + 4 < count; at += 4) __builtin_memcpy(to + at, from + at, 4 * sizeof(float));
    __builtin_memcpy(to + count - 4, from + count - 4, 4 * sizeof(float));
  } else {
    to[0] = from[0], to[count / 2] = from[count / 2], to[count - 1] = from[count - 1];
  }
}

// Adds exactly `count` floats of `from` to those of `to`.
inline void add(const float* from, Index count, float* to) {
  Index at = 0;
  for (; at + kLanes <= count; at += kLanes) store(to + at, load(to + at) + load(from + at));
  for (; at < count; ++at) to[at] += from[at];
}

// Returns exp(x) - 1 with a small relative error, for x clamped to [-88, 88]. NaN stays NaN.
//
// With x = n log(2) + r and |r| <= log(2) / 2, it is 2^n (exp(r) - 1) + (2^n - 1), and exp(r) - 1 is a Taylor series.
inline Vector exp_minus_one(Vector x) {
  x = filled(88) < x ? filled(88) : x;
  x = filled(-88) > x ? filled(-88) : x;
  constexpr float kRounder = 0x1.8p23f + 127;  // adding this leaves n + 127, the exponent of 2^n, in the last bits
  const Vector rounded = x * 1.44269504f + kRounder;
  const Vector n = rounded - kRounder;
  const Vector power = (Vector)((Bits)rounded << 23);
  const Vector r = (x - n * 0x1.62e4p-1f) - n * 1.42860682e-6f;  // log(2) in two parts, so the first product is exact
  Vector series = r * (1.0f / 5040) + 1.0f / 720;
  series = series * r + 1.0f / 120;
  series = series * r + 1.0f / 24;
  series = series * r + 1.0f / 6;
  series = series * r + 1.0f / 2;
  return power * (series * (r * r) + r) + (power - 1.0f);
}

inline Vector sigmoid(Vector x) { return 1.0f / (2.0f + exp_minus_one(-x)); }

inline Vector tanh(Vector x) {
  const Vector grown = exp_minus_one(x + x);
  return grown / (grown + 2.0f);
}
