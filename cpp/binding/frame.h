// What the bindings share: a Call over XLA's call frame, and XLA's errors from exceptions.
#pragma once

#include <algorithm>
#include <new>
#include <string>
#include <utility>

#include "core/call.h"
#include "xla/ffi/api/ffi.h"

namespace jax_aclnn {

namespace ffi = xla::ffi;

struct Frame {
  ffi::RemainingArgs operands;
  ffi::RemainingRets results;
  ffi::Dictionary attributes;
};

inline Dtype FromXla(ffi::DataType type) {
  constexpr ffi::DataType kInOrderOfDtype[] = {ffi::PRED, ffi::S8,  ffi::S16, ffi::S32, ffi::S64,
                                               ffi::U8,   ffi::U16, ffi::U32, ffi::U64, ffi::F16,
                                               ffi::BF16, ffi::F32, ffi::F64, ffi::C64, ffi::C128};
  const auto* found = std::find(std::begin(kInOrderOfDtype), std::end(kInOrderOfDtype), type);
  Require(found != std::end(kInOrderOfDtype), "a supported dtype");
  return static_cast<Dtype>(found - kInOrderOfDtype);
}

inline Buffer FromXla(const ffi::AnyBuffer& buffer) {
  const auto dims = buffer.dimensions();
  return {static_cast<char*>(buffer.untyped_data()), FromXla(buffer.element_type()), dims.begin(),
          static_cast<int64_t>(dims.size())};
}

// `Base` is a platform's kind of Call.
template <typename Base>
class FrameCall : public Base {
 public:
  int64_t Integer(std::string_view name) const final { return Attribute<int64_t>(name); }
  std::span<const int64_t> Integers(std::string_view name) const final {
    if (!frame_.attributes.contains(name)) return {};
    const auto numbers = Attribute<ffi::Span<const int64_t>>(name);
    return {numbers.begin(), numbers.size()};
  }
  bool HasText(std::string_view name) const final { return frame_.attributes.contains(name); }
  std::string_view Text(std::string_view name) const final {
    return Attribute<std::string_view>(name);
  }

 protected:
  explicit FrameCall(const Frame& frame) : frame_(frame) {
    this->NameBuffers(Base::kOperands, Text("operands"), frame.operands.size());
    this->NameBuffers(Base::kResults, Text("results"), frame.results.size());
  }
  ~FrameCall() = default;

 private:
  Buffer BufferAt(typename Base::Side side, int64_t position) const final {
    if (side == Base::kOperands) {
      auto operand = frame_.operands.get<ffi::AnyBuffer>(position);
      Require(operand.has_value(), "operands that are arrays");
      return FromXla(*operand);
    }
    auto result = frame_.results.get<ffi::AnyBuffer>(position);
    Require(result.has_value(), "results that are arrays");
    return FromXla(**result);
  }

  template <typename T>
  T Attribute(std::string_view name) const {
    auto value = frame_.attributes.get<T>(name);
    if (!value.has_value()) throw std::invalid_argument("expected attribute " + std::string(name));
    return *value;
  }

  const Frame frame_;
};

constexpr std::string_view kUsualAdvice =
    "Pass out_of_range=\"pad\" if -1 is padding, \"ignore\" to skip every such index, or \"wrap\" "
    "to "
    "take them modulo the size.";

// Runs `body`, and gives whatever it throws the name of the op and of its scope.
template <typename Body>
ffi::Error Catching(const ffi::Dictionary& attributes, const Body& body) {
  const auto failure = [&](ffi::ErrorCode code, const std::string& reason) {
    auto op = attributes.get<std::string_view>("op");
    auto scope = attributes.get<std::string_view>("scope");
    std::string message = std::string(op.has_value() ? *op : "jax_aclnn") + ": " + reason;
    if (scope.has_value() && !scope->empty()) message += " (in " + std::string(*scope) + ")";
    return ffi::Error(code, std::move(message));
  };
  try {
    body();
    return ffi::Error::Success();
  } catch (const IndexError& error) {
    auto own = attributes.get<std::string_view>("advice");
    const std::string advice(own.has_value() ? *own : kUsualAdvice);
    return failure(ffi::ErrorCode::kInvalidArgument, error.what() + (". " + advice));
  } catch (const std::invalid_argument& error) {
    return failure(ffi::ErrorCode::kInvalidArgument, error.what());
  } catch (const std::bad_alloc&) {
    return failure(ffi::ErrorCode::kResourceExhausted, "out of memory for scratch space");
  } catch (const std::exception& error) {
    return failure(ffi::ErrorCode::kInternal, error.what());
  }
}

}  // namespace jax_aclnn
