// Designs a network of compare-and-exchange steps that selects one rank from each of a group of overlapping windows.
//
// The cells that all the windows hold are sorted once, and those that can no longer be the answer are dropped. Then each
// half of the group merges in what its own windows share, and so on down to single windows (Adams, 2021).
#pragma once

#include <algorithm>

#include "ranks/merge.h"

namespace stridewise::ranks {

// Values are numbered: first the inputs, then the lower and the higher result of each exchange.
struct Exchange {
  int a, b;
};

// The footprint is `slices` by `columns`. Window w of the group is moved on by w slices, and the input in slice s and
// column c has the number s * columns + c.
class NetworkDesign {
 public:
  NetworkDesign(const std::uint8_t* footprint, int slices, int columns, int group, int rank)
      : inputs((slices + group - 1) * columns), footprint_(footprint), slices_(slices), columns_(columns) {
    last_use_.resize(inputs, -1);
    int cells = 0;
    for (int i = 0; i < slices * columns; ++i) cells += footprint[i];
    select({0, group}, {0, 0}, {}, {rank, cells});
  }

  // An exchange that has been made before is not made again.
  void exchange(int a, int b, int* result) {
    int found = last_use_[a];
    while (found >= 0 && exchanges[found].b != b) found = earlier_use_[found];
    if (found < 0) {
      found = exchanges.size();
      exchanges.push_back({a, b});
      earlier_use_.push_back(last_use_[a]);
      last_use_[a] = found;
      last_use_.push_back(-1), last_use_.push_back(-1);
    }
    result[0] = inputs + 2 * found, result[1] = result[0] + 1;
  }

  int inputs;
  std::vector<Exchange> exchanges;  // Some of them lead to no result.
  std::vector<int> results;

 private:
  using Values = std::vector<int>;
  struct Windows {
    int begin, end;
  };
  struct Goal {
    int rank, cells;  // Among the cells of a window that have not been dropped.
  };

  // `sorted` has the candidates among the cells that the windows `known` share.
  void select(Windows windows, Windows known, const Values& sorted, Goal goal) {
    const Values added = sorted_slices(windows, known, windows.begin, windows.end + slices_ - 1, goal);
    const Values candidates = trimmed(merged(sorted, added), goal);
    if (windows.end - windows.begin == 1) return results.push_back(candidates[0]);
    const int middle = (windows.begin + windows.end) / 2;
    select({windows.begin, middle}, windows, candidates, goal);
    select({middle, windows.end}, windows, candidates, goal);
  }

  bool is_shared(Windows windows, int slice, int column) const {
    if (windows.begin == windows.end || slice < windows.end - 1 || slice >= windows.begin + slices_) return false;
    for (int w = windows.begin; w < windows.end; ++w)
      if (!footprint_[(slice - w) * columns_ + column]) return false;
    return true;
  }

  // Each slice is sorted alone first, since other windows may want the same one.
  Values sorted_slices(Windows windows, Windows known, int begin, int end, Goal& goal) {
    std::vector<Values> lists;
    for (int slice = begin; slice < end; ++slice) {
      Values cells;
      for (int column = 0; column < columns_; ++column)
        if (is_shared(windows, slice, column) && !is_shared(known, slice, column))
          cells.push_back(slice * columns_ + column);
      if (!cells.empty()) lists.push_back(cells);
    }
    const auto sorted_cells = [&](int list) {
      const Values& cells = lists[list];
      return merged_all(0, cells.size(), goal, [&](int cell) { return Values{cells[cell]}; });
    };
    return lists.empty() ? Values{} : merged_all(0, lists.size(), goal, sorted_cells);
  }

  template <class Part>
  Values merged_all(int begin, int end, Goal& goal, const Part& part) {
    if (end - begin == 1) return part(begin);
    const Values front = merged_all(begin, (begin + end) / 2, goal, part);
    const Values back = merged_all((begin + end) / 2, end, goal, part);
    return trimmed(merged(front, back), goal);
  }

  // Drops the values that lie below or above the answer whatever the window's other cells hold.
  static Values trimmed(const Values& sorted, Goal& goal) {
    const int size = sorted.size();
    const int begin = std::max(0, goal.rank - (goal.cells - size)), end = std::min(size, goal.rank + 1);
    goal = {goal.rank - begin, goal.cells - (size - (end - begin))};
    return Values(sorted.begin() + begin, sorted.begin() + end);
  }

  Values merged(const Values& a, const Values& b) {
    Values result(a.size() + b.size()), spare(4 * result.size());
    merge_names({a.data(), 0, int(a.size())}, {b.data(), 0, int(b.size())}, result.data(), spare.data(), *this);
    return result;
  }

  const std::uint8_t* footprint_;
  int slices_, columns_;
  Values last_use_, earlier_use_;  // For each value, a chain of the exchanges in which it is `a`.
};

}  // namespace stridewise::ranks
