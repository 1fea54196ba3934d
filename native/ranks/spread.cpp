// Repeated binary dilation by its front alone, at a cost that follows the cells reached and not the rounds.
#include "ranks/ranks.h"

namespace stridewise {

void spread(Spread* cells, Index count, const std::vector<Index>& offsets, Index rounds) {
  std::vector<Index> front, next;
  for (Index i = 0; i < count; ++i)
    if (cells[i] == Spread::reached) front.push_back(i);
  for (; rounds > 0 && !front.empty(); --rounds) {
    for (const Index cell : front) {
      for (const Index offset : offsets) {
        const Index neighbour = cell + offset;
        if (neighbour < 0 || neighbour >= count || cells[neighbour] != Spread::open) continue;
        cells[neighbour] = Spread::reached;
        next.push_back(neighbour);
      }
    }
    front.swap(next);
    next.clear();
  }
}

}  // namespace stridewise
