// Views of device memory, for the fields of a job.
//
// A kernel assigns typed pointers to them, and everything is inlined into it. So the compiler knows
// each view's dtype, and whether it is present, and keeps only that branch.
//
// The program defines kLanes, the elements of a row that one thread owns, and kAligned, which says
// that the packed buffers start at multiples of 16 bytes. Those are the ones that are indexed in
// chunks of kLanes, and jax_aclnn/_backends/cuda/launch.py lists their fields.
#pragma once

#include <cstdint>

#define INLINE __device__ __forceinline__
#ifdef __CUDA_ARCH__
#define UNROLL _Pragma("unroll")
// Four loads are then in flight at once.
#define UNROLL_LOADS _Pragma("unroll 4")
#else
#define UNROLL
#define UNROLL_LOADS
#endif
#define FOR_LANES(lane) UNROLL for (int lane = 0; lane < kLanes; ++lane)

namespace jax_aclnn::cuda {

constexpr int AlignmentOf(int bytes, int element_bytes) {
  return !kAligned ? element_bytes : bytes < 16 ? bytes : 16;
}

template <typename T, int kCount = kLanes>
struct alignas(AlignmentOf(kCount * sizeof(T), sizeof(T))) Pack {
  INLINE T& operator[](int lane) { return lanes[lane]; }
  INLINE const T& operator[](int lane) const { return lanes[lane]; }

  T lanes[kCount];
};

using Lanes = Pack<float>;

INLINE Lanes Splat(float value) {
  Lanes result;
  FOR_LANES(i) result[i] = value;
  return result;
}

INLINE Lanes operator*(Lanes a, const Lanes& b) {
  FOR_LANES(i) a[i] *= b[i];
  return a;
}

// Gives the sum of every lane of term(0) up to term(chunks).
template <typename Term>
INLINE float SumOfChunks(int64_t chunks, const Term& term) {
  Lanes sums = Splat(0);
  UNROLL_LOADS for (int64_t chunk = 0; chunk < chunks; ++chunk) {
    const Lanes next = term(chunk);
    FOR_LANES(i) sums[i] += next[i];
  }
  float sum = 0;
  FOR_LANES(i) sum += sums[i];
  return sum;
}

// In a maximum, the first NaN beats everything.
INLINE bool Beats(float challenger, float best) {
  return challenger > best || (challenger != challenger && best == best);
}

template <typename T>
INLINE T Clamp(T value, T low, T high) {
  return value < low ? low : value > high ? high : value;
}

INLINE bool InRange(int64_t id, int64_t bound) {
  return static_cast<uint64_t>(id) < static_cast<uint64_t>(bound);
}

struct Bfloat16 {
  uint16_t bits;
};

struct Float16 {
  uint16_t bits;
};

INLINE float Widen(float value) { return value; }
INLINE void Narrow(float value, float& to) { to = value; }

INLINE float Widen(Bfloat16 value) { return __uint_as_float(uint32_t{value.bits} << 16); }
INLINE void Narrow(float value, Bfloat16& to) {
  const uint32_t bits = __float_as_uint(value);
  to.bits = value != value ? bits >> 16 | 0x40 : (bits + 0x7fff + (bits >> 16 & 1)) >> 16;
}

// The only code that differs between the device and its emulation.
#ifdef __CUDA_ARCH__
INLINE float Widen(Float16 value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}
INLINE void Narrow(float value, Float16& to) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(to.bits) : "f"(value));
}
#else
INLINE float Widen(Float16 value) { return __builtin_bit_cast(_Float16, value); }
INLINE void Narrow(float value, Float16& to) {
  to = __builtin_bit_cast(Float16, static_cast<_Float16>(value));
}
#endif

// Floats of any of the three dtypes, read and written as float32.
class Floats {
 public:
  Floats() = default;
  INLINE Floats(const float* data) : data_(const_cast<float*>(data)), kind_(kFloat32) {}
  INLINE Floats(const Bfloat16* data) : data_(const_cast<Bfloat16*>(data)), kind_(kBfloat16) {}
  INLINE Floats(const Float16* data) : data_(const_cast<Float16*>(data)), kind_(kFloat16) {}

  INLINE explicit operator bool() const { return kind_ != kAbsent; }

  INLINE float operator[](int64_t element) const { return Load<1>(element)[0]; }
  INLINE void Set(int64_t element, float value) const { Store(element, Pack<float, 1>{value}); }

  template <int kCount = kLanes>
  INLINE Pack<float, kCount> Load(int64_t chunk) const {
    if (kind_ == kBfloat16) return LoadAs<Bfloat16, kCount>(chunk);
    return kind_ == kFloat16 ? LoadAs<Float16, kCount>(chunk) : LoadAs<float, kCount>(chunk);
  }

  template <int kCount>
  INLINE void Store(int64_t chunk, const Pack<float, kCount>& values) const {
    if (kind_ == kBfloat16) return StoreAs<Bfloat16>(chunk, values);
    kind_ == kFloat16 ? StoreAs<Float16>(chunk, values) : StoreAs<float>(chunk, values);
  }

 private:
  template <typename T, int kCount>
  INLINE Pack<float, kCount> LoadAs(int64_t chunk) const {
    const Pack<T, kCount> stored = static_cast<const Pack<T, kCount>*>(data_)[chunk];
    Pack<float, kCount> values;
    UNROLL for (int i = 0; i < kCount; ++i) values[i] = Widen(stored[i]);
    return values;
  }

  template <typename T, int kCount>
  INLINE void StoreAs(int64_t chunk, const Pack<float, kCount>& values) const {
    Pack<T, kCount> stored;
    UNROLL for (int i = 0; i < kCount; ++i) Narrow(values[i], stored[i]);
    static_cast<Pack<T, kCount>*>(data_)[chunk] = stored;
  }

  void* data_ = nullptr;
  enum { kAbsent, kFloat32, kBfloat16, kFloat16 } kind_ = kAbsent;
};

// Integers of 32 or 64 bits. A uint64 that is too large reads as negative, and so out of range.
class Integers {
 public:
  Integers() = default;
  INLINE Integers(const int32_t* data) : data_(const_cast<int32_t*>(data)), kind_(kSigned) {}
  INLINE Integers(const uint32_t* data) : data_(const_cast<uint32_t*>(data)), kind_(kUnsigned) {}
  INLINE Integers(const int64_t* data) : data_(const_cast<int64_t*>(data)), kind_(kWide) {}
  INLINE Integers(const uint64_t* data) : data_(const_cast<uint64_t*>(data)), kind_(kWide) {}

  INLINE explicit operator bool() const { return kind_ != kAbsent; }

  INLINE int64_t operator[](int64_t i) const {
    if (kind_ == kWide) return static_cast<const int64_t*>(data_)[i];
    if (kind_ == kUnsigned) return static_cast<const uint32_t*>(data_)[i];
    return static_cast<const int32_t*>(data_)[i];
  }

  INLINE void Set(int64_t i, int64_t value) const {
    if (kind_ == kWide) {
      static_cast<int64_t*>(data_)[i] = value;
    } else {
      static_cast<uint32_t*>(data_)[i] = value;
    }
  }

 private:
  void* data_ = nullptr;
  enum { kAbsent, kSigned, kUnsigned, kWide } kind_ = kAbsent;
};

// Values of any dtype that are only moved. Their lanes are bytes.
class Bytes {
  template <bool kInWords, typename = void>
  struct ChunkOf {
    using Type = Pack<uint8_t>;
  };
  template <typename Unused>
  struct ChunkOf<true, Unused> {
    using Type = Pack<uint32_t, (kLanes + 3) / 4>;
  };

 public:
  using Chunk = ChunkOf<kAligned && kLanes >= 4>::Type;

  Bytes() = default;
  INLINE Bytes(const void* data) : data_(static_cast<Chunk*>(const_cast<void*>(data))) {}

  INLINE Chunk& operator[](int64_t chunk) const { return data_[chunk]; }

 private:
  Chunk* data_ = nullptr;
};

}  // namespace jax_aclnn::cuda
