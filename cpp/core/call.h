// What a handler sees of one custom call, on any platform. Only the binding knows about XLA.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "core/buffer.h"
#include "core/enums.h"

namespace jax_aclnn {

// The parts of `text` between spaces.
std::vector<std::string_view> Words(std::string_view text);

// Buffers are found by name. Every accessor throws if the call lacks what is asked for.
class Call {
 public:
  Buffer Operand(std::string_view name) const { return Required(kOperands, name); }
  Buffer Result(std::string_view name) const { return Required(kResults, name); }
  std::optional<Buffer> OptionalOperand(std::string_view name) const {
    return Find(kOperands, name);
  }
  std::optional<Buffer> OptionalResult(std::string_view name) const { return Find(kResults, name); }
  // All the buffers of one name, in order.
  std::vector<Buffer> Operands(std::string_view name) const { return FindAll(kOperands, name); }
  std::vector<Buffer> Results(std::string_view name) const { return FindAll(kResults, name); }
  int64_t result_count() const { return lists_[kResults].count; }

  virtual int64_t Integer(std::string_view attribute) const = 0;
  // This one is empty if the attribute is absent.
  virtual std::span<const int64_t> Integers(std::string_view attribute) const = 0;
  virtual bool HasText(std::string_view attribute) const = 0;
  virtual std::string_view Text(std::string_view attribute) const = 0;

  // The entry of `table` whose name the attribute holds.
  template <typename Entry, size_t kCount>
  const Entry& Choice(std::string_view attribute, const Entry (&table)[kCount]) const {
    const std::string_view name = Text(attribute);
    for (const Entry& entry : table) {
      if (name == entry.name) return entry;
    }
    throw std::invalid_argument("expected a known " + std::string(attribute) + ", got '" +
                                std::string(name) + "'");
  }

 protected:
  enum Side { kOperands, kResults };

  // A subclass calls this for each side as it is constructed. `names`, which must outlive the call,
  // has a word for each of the `count` buffers.
  void NameBuffers(Side side, std::string_view names, int64_t count);
  virtual Buffer BufferAt(Side side, int64_t position) const = 0;
  ~Call() = default;

 private:
  struct List {
    std::string_view names;
    int64_t count = 0;
  };

  Buffer Required(Side side, std::string_view name) const;
  std::optional<Buffer> Find(Side side, std::string_view name) const;
  std::vector<Buffer> FindAll(Side side, std::string_view name) const;

  List lists_[2];
};

}  // namespace jax_aclnn
