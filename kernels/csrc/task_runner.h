// Runs a list of kernel calls on OpenMP's threads, which are also torch's.
//
// A call is split into tasks. Each thread owns a contiguous range of them, so it reads memory in
// order, and then steals from the others' ranges. The next call waits for the tasks, not for the
// threads: one that has lost its core to the router delays the rest only while it is inside a task.
#pragma once
#include <omp.h>
#include <sched.h>

#include <atomic>
#include <vector>

#include "simd.h"

struct alignas(64) Counter { std::atomic<Int> value{0}; };

// One thread's view of a call's tasks.
struct Tasks {
  Counter* taken;  // from each thread's range
  Int count, threads, thread;
  std::atomic<const char*>& failure;
  Int ranges_done = 0, finished = 0;

  bool next(Int& task) {
    for (; ranges_done < threads; ranges_done++) {
      Int owner = (thread + ranges_done) % threads;
      Int start = count * owner / threads, end = count * (owner + 1) / threads;
      if (start + taken[owner].value.load(std::memory_order_relaxed) >= end) continue;
      task = start + taken[owner].value.fetch_add(1, std::memory_order_relaxed);
      if (task < end) return ++finished;
    }
    return false;
  }

  // Bounds check that records the failure. If it returns true, the task must skip that access.
  bool out_of_range(Int index, Int size, const char* reason) {
    if (index >= 0 && index < size) return false;
    failure = reason;
    return true;
  }
};

// One of `parts` equal slices of a call's tasks, for a kernel that runs another inside a task.
struct TaskSlice {
  Int task, end;

  TaskSlice(Int count, Int index, Int parts)
      : task(count * index / parts), end(count * (index + 1) / parts) {}
  bool next(Int& taken) { return (taken = task++) < end; }
};

// A call is the address of a `Kernel`, and then its arguments: a struct of 8-byte fields.
struct Kernel {
  Int argument_bytes;
  Int (*count_tasks)(const void*);
  void (*run)(const void*, Tasks&);
};

template <class Call> constexpr Kernel kernel_of() {
  return {
      sizeof(Call),
      [](const void* call) { return static_cast<const Call*>(call)->count_tasks(); },
      [](const void* call, Tasks& tasks) { static_cast<const Call*>(call)->run(tasks); },
  };
}

// Thread-local scratch memory. It grows as needed, and loses its contents when it does.
class Scratch {
  struct alignas(64) CacheLine { char bytes[64]; };
  std::vector<CacheLine> lines;

 public:
  template <class T> T* reserve(Int count) {
    size_t needed = divide_up(count * sizeof(T), sizeof(CacheLine));
    if (needed > lines.size()) lines = std::vector<CacheLine>(needed);
    return reinterpret_cast<T*>(lines.data());
  }
};

inline void wait_for(const Counter& counter, Int value) {
  constexpr int SPINS = 200;  // a few microseconds; after that, yield the core
  for (int spins = 0; counter.value.load(std::memory_order_acquire) < value; spins++) {
    if (spins < SPINS) _mm_pause();
    else sched_yield();
  }
}

// Returns null, or an error message.
inline const char* run_calls(const char* calls, Int bytes, Int threads) {
  struct Call { const Kernel* kernel; const void* arguments; Int task_count; };
  std::vector<Call> parsed;
  for (const char* at = calls; at < calls + bytes;) {
    auto kernel = read<const Kernel*>(at);
    at += sizeof kernel;
    parsed.push_back({kernel, at, kernel->count_tasks(at)});
    at += kernel->argument_bytes;
  }
  std::vector<Counter> counters(parsed.size() * (threads + 1));
  std::atomic<const char*> failure{nullptr};
#pragma omp parallel num_threads(threads)
  {
    Counter* finished = counters.data();
    for (const Call& call : parsed) {
      if (finished->value.load(std::memory_order_relaxed) < call.task_count) {
        Tasks tasks{finished + 1, call.task_count, threads, omp_get_thread_num(), failure};
        call.kernel->run(call.arguments, tasks);
        finished->value.fetch_add(tasks.finished, std::memory_order_release);
      }
      wait_for(*finished, call.task_count);
      finished += threads + 1;
    }
  }
  return failure;
}
