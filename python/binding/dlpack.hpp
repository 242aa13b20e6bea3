// The parts of the DLPack 1.x binary interface that a consumer needs.
// tests/python/test_dlpack.py compares them with the standard's own header.
#pragma once

#include <cstdint>

namespace tilewright::python::dlpack {

enum class DeviceType : int32_t {  // NOLINT(performance-enum-size): the standard fixes it
  cpu = 1,
  cuda = 2,
  cuda_host = 3,
  metal = 8,
  rocm = 10,
  rocm_host = 11,
  cuda_managed = 13,
};

enum class TypeCode : uint8_t {
  signed_integer = 0,
  unsigned_integer = 1,
  ieee_float = 2,
  bfloat = 4,
  boolean = 6,
  e4m3fn = 10,
  e4m3fnuz = 11,
  e5m2 = 12,
  e8m0 = 14,
  e2m1 = 17,
};

struct Tensor {
  void* data;
  DeviceType device_type;
  int32_t device_index;
  int32_t rank;
  TypeCode code;
  uint8_t bits;
  uint16_t lanes;
  const int64_t* shape;
  const int64_t* strides;  ///< These are null for a row-major tensor.
  uint64_t byte_offset;
};

struct Version {
  uint32_t major, minor;
};

/// A change of major version may change the layout of all that follows a Version.
inline constexpr uint32_t kMajorVersion = 1;

// These are the flags of a VersionedTensor.
inline constexpr uint64_t kReadOnly = 1;
inline constexpr uint64_t kIsCopied = 2;

/// What a "dltensor_versioned" capsule points to. A "dltensor" capsule's target starts with the Tensor itself.
struct VersionedTensor {
  Version version;
  void* context;
  void (*deleter)(VersionedTensor*);
  uint64_t flags;
  Tensor tensor;
};

/// A tensor type's `__dlpack_c_exchange_api__`. The functions return 0, or set a Python error.
struct ExchangeApi {
  Version version;
  const ExchangeApi* previous;
  void* allocate;
  void* export_owned;
  void* import_owned;
  int (*borrow)(void* object, Tensor* tensor);  ///< This may be null.
  int (*current_stream)(DeviceType type, int32_t index, void** stream);
};

}  // namespace tilewright::python::dlpack
