// The kernel of `ngrams/reference.py`, a row to a task.
#pragma once
#include "team.h"

struct Continuation {
  const int32_t* history;  // [all_rows, width]
  Int all_rows, width;
  const int64_t *lasts, *rows;
  Int longest;
  int64_t* out;  // [row_count, count]
  Int row_count, count;

  Int count_tasks() const { return row_count; }

  void work(Tasks& tasks) const {
    for (Int task; tasks.next(task);) {
      if (tasks.refuses(rows[task], all_rows, "a row is outside the history")) continue;
      const Int last = lasts[rows[task]];
      if (tasks.refuses(last, width, "a row is longer than its history")) continue;
      const int32_t* tokens = history + rows[task] * width;
      Int best = last;  // where the continuation starts
      for (Int start = last, matched = 0; start > matched && matched < longest; start--) {
        Int length = 0, most = std::min(start, longest);
        while (length < most && tokens[start - 1 - length] == tokens[last - length]) length++;
        if (length > matched) matched = length, best = start;
      }
      for (Int i = 0; i < count; i++) out[task * count + i] = tokens[best + i % (last + 1 - best)];
    }
  }
};
