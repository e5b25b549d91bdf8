#include "example.h"

#include <algorithm>
#include <atomic>
#include <cmath>
#include <cstdio>
#include <cstdlib>
#include <cstring>
#include <new>

#include "cpu/simd.h"
#include "pool.h"

// How many more aligned allocations succeed before one fails. Scratch space is aligned.
static std::atomic<int64_t> allocations_left = -1;

// The linker sends operator new(size_t, std::align_val_t) through this.
extern "C" void* __real__ZnwmSt11align_val_t(size_t, std::align_val_t);
extern "C" void* __wrap__ZnwmSt11align_val_t(size_t bytes, std::align_val_t alignment) {
  if (allocations_left.fetch_sub(1, std::memory_order_relaxed) == 0) throw std::bad_alloc();
  return __real__ZnwmSt11align_val_t(bytes, alignment);
}

namespace jax_aclnn::test {
namespace {

class Run final : public HostCall {
 public:
  Run(Example& example, const Workers& workers, bool in_place, std::string_view out_of_range)
      : results(example.expected),
        example_(example),
        workers_(workers),
        out_of_range_(out_of_range) {
    for (auto& [name, operand] : example.operands) {
      buffers_[kOperands].push_back(operand.View());
      names_[kOperands] += name + " ";
    }
    for (auto& [name, result] : results) {
      if (result.size() > 0) std::memset(result.bytes.data(), 0x5a, result.bytes.size());
      const auto alias = example.in_place.find(name);
      for (size_t i = 0; in_place && alias != example.in_place.end() && i < example.operands.size();
           ++i) {
        if (example.operands[i].first != alias->second) continue;
        result = example.operands[i].second;
        buffers_[kOperands][i] = result.View();
      }
      buffers_[kResults].push_back(result.View());
      names_[kResults] += name + " ";
    }
    for (const Side side : {kOperands, kResults})
      NameBuffers(side, names_[side], buffers_[side].size());
  }

  // The message of the handler's error, if there is one.
  std::optional<std::string> Error() {
    try {
      example_.handler(*this);
      return std::nullopt;
    } catch (const std::invalid_argument& error) {
      return error.what();
    }
  }

  [[noreturn]] void Fail(const std::string& what) const {
    test::Fail(what + "\n  at level " + SimdLevel() + " on " + std::to_string(workers_.threads()) +
               " threads, in " + example_.Describe());
  }

  int64_t Integer(std::string_view name) const override {
    return example_.integers.at(std::string(name));
  }
  std::span<const int64_t> Integers(std::string_view name) const override {
    const auto found = example_.lists.find(std::string(name));
    return found == example_.lists.end() ? std::span<const int64_t>() : found->second;
  }
  bool HasText(std::string_view name) const override {
    return example_.texts.contains(std::string(name));
  }

  std::string_view Text(std::string_view name) const override {
    return name == "out_of_range" ? out_of_range_ : example_.texts.at(std::string(name));
  }
  const Workers& workers() const override { return workers_; }

  Buffers results;

 private:
  Buffer BufferAt(Side side, int64_t position) const override { return buffers_[side][position]; }

  const Example& example_;
  const Workers& workers_;
  std::string_view out_of_range_;
  std::vector<Buffer> buffers_[2];
  std::string names_[2];
};

bool IsClose(const Array& actual, const Array& expected) {
  const Dtype part = PartOf(expected.dtype);
  const double tolerance = IsHalf(part) ? 1e-2 : part == Dtype::kFloat32 ? 1e-4 : 1e-12;
  double largest = 1;
  for (int64_t i = 0; i < expected.parts(); ++i) {
    largest = std::max(largest, std::abs(expected.Real(i)));
  }
  for (int64_t i = 0; i < expected.parts(); ++i) {
    if (!(std::abs(actual.Real(i) - expected.Real(i)) <= tolerance * largest)) return false;
  }
  return true;
}

void Compare(const Run& run, const Buffers& expected, bool exact) {
  for (size_t i = 0; i < expected.size(); ++i) {
    const Array& actual = run.results[i].second;
    if (actual.bytes == expected[i].second.bytes) continue;
    if (!exact && IsFloat(PartOf(actual.dtype)) && IsClose(actual, expected[i].second)) continue;
    run.Fail("result " + expected[i].first + " is wrong");
  }
}

// Keeps as many of the old bytes as fit, so that ids and offsets stay plausible.
void Deform(Array& array, Draw& draw) {
  Shape& shape = array.shape;
  const int64_t change = shape.empty() ? draw.Below(2) : draw.Below(5);
  if (change == 0) {
    array.dtype = draw.OneIn(2) ? draw.AnyDtype() : draw.IdDtype();
  } else if (change == 1) {
    shape.insert(shape.begin() + draw.Below(shape.size() + 1), 1 + shape.size() % 2);
  } else if (change == 2) {
    shape.erase(shape.begin() + draw.Below(shape.size()));
  } else {
    int64_t& size = shape[draw.Below(shape.size())];
    size = draw.Among<int64_t>({0, 1, size / 2, size + 1, 2 * size});
  }
  array.bytes.resize(Product(shape) * SizeOf(array.dtype));
  array.bytes.shrink_to_fit();
}

void Deform(Example& example, Draw& draw) {
  if (example.operands.empty() || example.expected.empty()) return;
  const auto chosen = example.operands.begin() + draw.Below(example.operands.size());
  Array* const operand = &chosen->second;
  const int64_t change = draw.Below(8);
  if (change == 0) {
    example.operands.erase(chosen);
  } else if (change == 1 && !example.integers.empty()) {
    auto& [name, value] = *std::next(example.integers.begin(), draw.Below(example.integers.size()));
    value = draw.OneIn(2) || example.trusted.contains(name) ? draw.Below(4) : draw.Stray(0);
  } else if (change == 3 && !example.lists.empty() && draw.OneIn(2)) {
    auto& list = std::next(example.lists.begin(), draw.Below(example.lists.size()))->second;
    list[draw.Below(list.size())] = draw.OneIn(2) ? draw.Below(9) : draw.Stray(0);
  } else if (change < 6 && example.trusted.contains(chosen->first)) {
    return;
  } else if (change == 2 && !IsFloat(operand->dtype) && operand->size() > 0) {
    const int64_t position = draw.Below(operand->size());
    operand->SetInteger(position, draw.Stray(operand->size()));
  } else {
    Deform(change < 6 ? *operand : example.expected[draw.Below(example.expected.size())].second,
           draw);
  }
}

}  // namespace

bool Example::Accepts(const Array& ids, int64_t position, int64_t bound) {
  const int64_t id = ids.Integer(position);
  if (0 <= id && id < bound) return true;
  if (position < first_bad_) {
    first_bad_ = position;
    const bool huge = ids.dtype == Dtype::kUint64;
    error = "index " + (huge ? std::to_string(uint64_t(id)) : std::to_string(id)) + " at position";
  }
  return false;
}

std::string Example::Describe() const {
  std::string text;
  for (const auto& [name, operand] : operands) text += name + ":" + operand.Describe() + " ";
  for (const auto& [name, value] : integers) text += name + "=" + std::to_string(value) + " ";
  for (const auto& [name, value] : texts) text += name + "=" + value + " ";
  text += "->";
  for (const auto& [name, result] : expected) text += " " + name + ":" + result.Describe();
  return text;
}

void Fail(const std::string& message) {
  std::printf("FAILED: %s\n", message.c_str());
  std::fflush(stdout);
  std::_Exit(1);
}

void CheckResults(Example& example, Draw& draw) {
  std::optional<Buffers> first;
  const std::vector<std::string> levels = SimdLevels();
  const size_t pools = std::size(Pools()), shift = draw.Below(levels.size());
  for (size_t i = 0; i < std::max(levels.size(), pools); ++i) {
    SetSimdLevel(levels[(i + shift) % levels.size()]);
    const Pool& pool = Pools()[i % pools];
    const bool in_place = draw.OneIn(2);
    if (!example.error.empty()) {
      Run run(example, pool, in_place, "raise");
      const std::string error = run.Error().value_or("no error");
      if (error.find(example.error) == error.npos) run.Fail(error + ", not " + example.error);
    }
    if (example.always_raises) continue;
    Run run(example, pool, in_place, example.has_bad_id() ? "ignore" : "raise");
    if (const auto error = run.Error()) run.Fail(*error);
    if (example.normalise) example.normalise(run.results);
    Compare(run, first ? *first : example.expected, first || example.exact);
    if (!first) first = std::move(run.results);
  }
}

int64_t CheckFailedAllocations(Example& example) {
  if (example.always_raises) return 0;  // Either error could come first.
  int64_t failures = 0;
  for (int64_t successes = 0; successes < 8; ++successes) {
    Run run(example, Pools()[2], false, "ignore");
    allocations_left = successes;
    try {
      run.Error();
    } catch (const std::bad_alloc&) {
      ++failures;
      continue;
    }
    if (allocations_left.exchange(-1) < 0) run.Fail("a failed allocation went unreported");
    break;
  }
  return failures;
}

void CheckInconsistentCalls(const Example& example, Draw& draw) {
  for (int attempt = 0; attempt < 30; ++attempt) {
    Example deformed = example;
    do Deform(deformed, draw);
    while (draw.OneIn(3));
    Run(deformed, CallingThread(), false, draw.Among({"raise", "ignore"})).Error();
  }
  Example lacking = example;
  lacking.expected.clear();
  lacking.operands.clear();
  Run run(lacking, CallingThread(), false, "raise");
  if (!run.Error()) run.Fail("a call with no buffers was accepted");
}

}  // namespace jax_aclnn::test
