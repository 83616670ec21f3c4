// One of a LoRA adapter's two products, for each run of rows that have the same slot.
#pragma once
#include "product.h"

struct AdapterSlot {
  const void* weights[2];  // down, and up
  Int rank;                // 0 if it is empty
};

struct AdapterProduct {
  static constexpr Int SLICES = 8, MOST_RUN = 96;

  // Its rows between the products have room for the highest rank, but a run's lie close together.
  Product all;
  const int64_t* row_slots;  // negative for none
  const AdapterSlot* slots;
  Int is_up;

  Int count_tasks() const { return SLICES; }

  void work(Tasks& tasks) const {
    with_type(all.type, [&](auto value) {
      using T = decltype(value);
      for (Int task; tasks.next(task);) {
        for (Int first = 0, end, run = 0; first < all.rows; first = end) {
          const Int slot = row_slots[first], most = std::min(first + MOST_RUN, all.rows);
          for (end = first + 1; end < most && row_slots[end] == slot;) end++;
          if (slot < 0 || slots[slot].rank == 0) continue;
          Product own = all.for_rows<T>(first, end - first, slots[slot].weights[is_up]);
          (is_up ? own.inputs : own.outputs) = slots[slot].rank;
          // A run may have a single task, so the runs start at slices far apart.
          Slice slice(own.count_tasks(), (task + 5 * run++) % SLICES, SLICES);
          own.work_in<T>(slice);
        }
      }
    });
  }
};
