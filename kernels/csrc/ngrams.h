// N-gram lookup for speculative decoding, as in `ngrams/reference.py`. A task is one row.
#pragma once
#include "task_runner.h"

struct NgramLookup {
  const int32_t* history;  // [all_rows, width]
  Int all_rows, width;
  const int64_t *last_positions, *rows;
  Int max_ngram;
  int64_t* out;  // [row_count, count]
  Int row_count, count;

  Int count_tasks() const { return row_count; }

  void run(Tasks& tasks) const {
    for (Int task; tasks.next(task);) {
      if (tasks.out_of_range(rows[task], all_rows, "a row is outside the history")) continue;
      const Int last = last_positions[rows[task]];
      if (tasks.out_of_range(last, width, "a row is longer than its history")) continue;
      const int32_t* tokens = history + rows[task] * width;
      Int best = last;  // where the continuation starts
      for (Int start = last, matched = 0; start > matched && matched < max_ngram; start--) {
        Int length = 0, limit = std::min(start, max_ngram);
        while (length < limit && tokens[start - 1 - length] == tokens[last - length]) length++;
        if (length > matched) matched = length, best = start;
      }
      for (Int i = 0; i < count; i++) out[task * count + i] = tokens[best + i % (last + 1 - best)];
    }
  }
};
