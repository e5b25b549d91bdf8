// The one owner of a set of CANN handles.
#pragma once

#include <exception>
#include <functional>
#include <vector>

namespace jax_aclnn::ascend {

// Call ReleaseAll() to hear of failures. The destructor is for when another error is on its way.
class Owner {
 public:
  Owner() = default;
  Owner(const Owner&) = delete;
  ~Owner() { Release(); }

  template <typename Action>
  void OnRelease(const Action& release) {
    try {
      releases_.emplace_back(release);
    } catch (...) {
      release();
      throw;
    }
  }

  // `destroy` must outlive this owner.
  template <typename Handle, typename Destroy>
  Handle Own(Handle handle, const Destroy& destroy) {
    OnRelease([handle, &destroy] { destroy(handle); });
    return handle;
  }

  // Call this once CANN has taken the handle over.
  void Disown() { releases_.clear(); }

  // Releases every handle once, the newest first, and then throws the first failure.
  void ReleaseAll() {
    if (const std::exception_ptr failure = Release()) std::rethrow_exception(failure);
  }

 private:
  std::exception_ptr Release() noexcept {
    std::exception_ptr first_failure;
    for (; !releases_.empty(); releases_.pop_back()) {
      try {
        releases_.back()();
      } catch (...) {
        if (!first_failure) first_failure = std::current_exception();
      }
    }
    return first_failure;
  }

  std::vector<std::function<void()>> releases_;
};

}  // namespace jax_aclnn::ascend
