#include "support/run_all.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <future>
#include <utility>

namespace memplan {
namespace {

thread_local std::size_t allowed_threads = 1;

}  // namespace

void run_all(const std::vector<Task>& tasks) {
  const std::launch policy = allowed_threads > 1 ? std::launch::async : std::launch::deferred;
  std::vector<std::future<void>> running;  // Each waits for its thread as it is destroyed.
  running.reserve(tasks.size());
  for (const Task& task : tasks) {
    running.push_back(std::async(running.empty() ? std::launch::deferred : policy, [&task, count = allowed_threads] {
      const AllowThreads inherited(count);
      task();
    }));
  }
  for (std::future<void>& task : running) task.get();
}

void run_each(std::size_t count, const std::function<void(std::size_t)>& task) {
  if (count == 0) return;
  const std::size_t workers = std::min(allowed_threads, count);
  const std::size_t threads_of_each = allowed_threads / workers;
  std::vector<std::exception_ptr> errors(count);
  std::atomic<std::size_t> next = 0;
  const auto work = [&] {
    const AllowThreads threads(threads_of_each);
    for (std::size_t i = next++; i < count; i = next++) {
      try {
        task(i);
      } catch (...) {
        errors[i] = std::current_exception();
      }
    }
  };
  run_all(std::vector<Task>(workers, work));
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

std::size_t thread_count() { return allowed_threads; }

AllowThreads::AllowThreads(std::size_t count)
    : outer_(std::exchange(allowed_threads, std::max<std::size_t>(count, 1))) {}

AllowThreads::~AllowThreads() { allowed_threads = outer_; }

}  // namespace memplan
