#pragma once

#include <functional>
#include <vector>

namespace memplan {

using Task = std::function<void()>;

// Runs the tasks side by side, the first on this thread, and returns once all have ended. Where threads are not
// allowed, it runs them in order, so a task may wait only for one before it. If several throw, the first in the list is
// thrown on.
void run_all(const std::vector<Task>& tasks);

// Calls `task` with each index below `count`, on as many threads as are allowed. Those threads are shared out among the
// calls that run at once. If several throw, the one with the lowest index is thrown on.
void run_each(std::size_t count, const std::function<void(std::size_t)>& task);

// How many tasks are worth running at once. It is 1 outside an `AllowThreads`.
std::size_t thread_count();

// Until the end of the block, and in the tasks that are started within it.
class [[nodiscard]] AllowThreads {
 public:
  explicit AllowThreads(std::size_t count);
  ~AllowThreads();
  AllowThreads(const AllowThreads&) = delete;
  AllowThreads& operator=(const AllowThreads&) = delete;

 private:
  std::size_t outer_;
};

}  // namespace memplan
