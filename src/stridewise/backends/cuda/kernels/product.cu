// A convolution or either of its gradients as a matrix product that is never laid out in memory (an implicit GEMM):
//
//   result[row, column] = sum over the depth of dense[row, depth] * windowed[column, depth]
//
// A block computes `kRows` by `kColumns` results, and each thread `kOwnRows` by `kOwnColumns` of them. The operands pass
// through shared memory `kDepth` terms at a time, and the next ones are copied while these are multiplied.

// Where a row, a column or a term lies in the two arrays that it indexes, and what it adds to a position in space.
struct alignas(16) Entry {
  Index offsets[2], at[kRank];
};

// The rows, the columns or the depth. Each number in it has one digit for an image or a channel, and one for each axis.
struct Range {
  Index count, outer, outer_is_fastest, outer_strides[2];
  Index origin_offsets[2], origin[kRank];
  struct {
    Index extent, step, strides[2];
  } axes[kRank];

  __device__ Entry locate(Index number, Index& outer_digit) const {
    Entry entry = {{origin_offsets[0], origin_offsets[1]}, {}};
    if (outer_is_fastest) outer_digit = take_digit(number, outer);
    EACH_AXIS(back) {
      const int a = kRank - 1 - back;
      const Index digit = take_digit(number, axes[a].extent);
      entry.at[a] = origin[a] + digit * axes[a].step;
      for (int side = 0; side < 2; ++side) entry.offsets[side] += digit * axes[a].strides[side];
    }
    if (!outer_is_fastest) outer_digit = number;
    for (int side = 0; side < 2; ++side) entry.offsets[side] += outer_digit * outer_strides[side];
    return entry;
  }
};

struct Product {
  Range rows, columns, depth;  // They index (dense, result), (windowed, result) and (dense, windowed).
  Index dense_group_stride, windowed_group_stride, result_group_stride;
  Index parts, part_depth, part_stride;  // The depth is dealt out in parts, each with a result of its own.
  Index windowed_sizes[kRank];           // `windowed` is zero unless column.at + depth.at lies within these.
  Index result_sizes[kRank], result_steps[kRank];  // A result exists if row.at + column.at * step lies within these.
};

constexpr int kThreadsDown = kRows / kOwnRows, kThreadsAcross = kColumns / kOwnColumns, kThreads = kThreadsDown * kThreadsAcross;
constexpr int kLanesAcross = 32 / kLanesDown;
constexpr int kLocated = 64;  // Terms are located this many at a time.
constexpr Index kNowhere = -(Index(1) << (8 * sizeof(Index) - 2));

struct alignas(16) Quad {
  T at[4];
};

// A thread reads its operands as quads, but the results of neighbouring lanes should be neighbours in memory.
// So this is the row or column that a slot of shared memory holds.
template <int lanes>
__device__ int held_by(int slot) {
  return slot / (4 * lanes) * (4 * lanes) + slot % (4 * lanes) / 4 + slot % 4 * lanes;
}

// Copies an element, or zero, to shared memory by the next `finish_copies`.
__device__ inline void start_copy(T* target, const T* source, bool is_real) {
#if __CUDA_ARCH__ >= 800
  asm volatile("{ .reg .pred absent; setp.eq.u32 absent, %2, 0; cp.async.ca.shared.global [%0], [%1], %3, absent; }" ::"r"(
                   unsigned(__cvta_generic_to_shared(target))),
               "l"(source), "r"(unsigned(is_real)), "n"(sizeof(T)));
#else
  *target = is_real ? *source : T(0);
#endif
}

__device__ inline void finish_copies() {
#if __CUDA_ARCH__ >= 800
  asm volatile("cp.async.wait_all;" ::: "memory");
#endif
  __syncthreads();
}

// The spare quad spreads a column of the panel over the banks.
template <int length>
using Panel = Quad[kDepth][length / 4 + 1];

// Neighbouring threads take neighbouring terms if those are neighbours in memory, and otherwise neighbouring slots.
template <int length, bool is_along_depth, bool is_windowed>
__device__ __forceinline__ void start_panel(const Product& product, Panel<length>& panel, const T* source, const Entry* slots, const Entry* terms) {
  constexpr int most_down = kThreads / (length < 32 ? length : 32);
  constexpr int down = is_along_depth ? 8 : most_down < kDepth ? most_down : kDepth, across = kThreads / down;
  const int first_slot = is_along_depth ? threadIdx.x / down : threadIdx.x % across;
  const int first_term = is_along_depth ? threadIdx.x % down : threadIdx.x / across;
  if (across > length && first_slot >= length) return;
  Entry own_terms[kDepth / down];
  UNROLLED for (int i = 0; i < kDepth / down; ++i) own_terms[i] = terms[first_term + i * down];
  UNROLLED for (int later = 0; later < length; later += across) {
    const Entry slot = slots[first_slot + later];
    const T* first = advanced(source, slot.offsets[0]);
    UNROLLED for (int i = 0; i < kDepth / down; ++i) {
      const Entry& term = own_terms[i];
      bool is_real = is_windowed || term.at[0] != kNowhere;
      if constexpr (is_windowed) EACH_AXIS(a) is_real &= is_within(slot.at[a] + term.at[a], product.windowed_sizes[a]);
      start_copy(reinterpret_cast<T*>(panel[first_term + i * down]) + first_slot + later, advanced(first, term.offsets[is_windowed]), is_real);
    }
  }
}

// `bias` has an element for each group and outer digit of the rows, or is null.
extern "C" __global__ void __launch_bounds__(kThreads, kResidentBlocks)
product(Product product, const T* dense, const T* windowed, const T* bias, T* result) {
  __shared__ Panel<kRows> dense_panels[2];
  __shared__ Panel<kColumns> windowed_panels[2];
  __shared__ Entry rows[kRows], columns[kColumns], terms[2 * kLocated];
  __shared__ T biases[kRows];

  Index group = blockIdx.x, outer_digit;
  const Index first_row = take_digit(group, ceil_divide(product.rows.count, kRows)) * kRows;
  const Index first_column = take_digit(group, ceil_divide(product.columns.count, kColumns)) * kColumns;
  const Index part = take_digit(group, product.parts), first_term = part * product.part_depth;
  const Index left = product.depth.count - first_term, depth = left < product.part_depth ? left : product.part_depth;
  dense += group * product.dense_group_stride;
  windowed += group * product.windowed_group_stride;

  // Slots past the end repeat the first, and are not stored.
  for (int slot = threadIdx.x; slot < kRows; slot += kThreads) {
    const Index row = first_row + held_by<kLanesDown>(slot);
    rows[slot] = product.rows.locate(row < product.rows.count ? row : first_row, outer_digit);
    if (row >= product.rows.count) rows[slot].at[0] = kNowhere;
    biases[slot] = bias && !part ? bias[group * product.rows.outer + outer_digit] : T(0);
  }
  for (int slot = threadIdx.x; slot < kColumns; slot += kThreads) {
    const Index column = first_column + held_by<kLanesAcross>(slot);
    columns[slot] = product.columns.locate(column < product.columns.count ? column : first_column, outer_digit);
  }
  const auto locate_terms = [&](Index start) {
    if (threadIdx.x >= kLocated) return;
    const Index term = start + threadIdx.x;
    terms[term & (2 * kLocated - 1)] = term < depth ? product.depth.locate(first_term + term, outer_digit) : Entry{{}, {kNowhere}};
  };
  const auto start_panels = [&](Index start, int buffer) {
    const Entry* own_terms = terms + (start & (2 * kLocated - 1));
    start_panel<kRows, kDenseAlongDepth, false>(product, dense_panels[buffer], dense, rows, own_terms);
    start_panel<kColumns, kWindowedAlongDepth, true>(product, windowed_panels[buffer], windowed, columns, own_terms);
  };
  locate_terms(0);
  __syncthreads();
  if (depth > 0) start_panels(0, 0);

  // The lowest bit of a lane counts down and the next across, since a pair of lanes that read one quad share the read.
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  constexpr int pair = kLanesDown > 1 ? 2 : 1, warps_across = kThreadsAcross / kLanesAcross;
  const int down = warp / warps_across * kLanesDown + lane / (pair * kLanesAcross) * pair + lane % pair;
  const int across = warp % warps_across * kLanesAcross + lane / pair % kLanesAcross;

  T sums[kOwnRows][kOwnColumns] = {};
  int buffer = 0;
  for (Index start = 0; start < depth; start += kDepth, buffer ^= 1) {
    finish_copies();
    if (start + kDepth < depth) start_panels(start + kDepth, buffer ^ 1);
    if (((start + 2 * kDepth) & (kLocated - 1)) == 0) locate_terms(start + 2 * kDepth);
    UNROLLED for (int term = 0; term < kDepth; ++term) {
      Quad of_rows[kOwnRows / 4], of_columns[kOwnColumns / 4];
      UNROLLED for (int i = 0; i < kOwnRows / 4; ++i) of_rows[i] = dense_panels[buffer][term][down + i * kThreadsDown];
      UNROLLED for (int j = 0; j < kOwnColumns / 4; ++j) of_columns[j] = windowed_panels[buffer][term][across + j * kThreadsAcross];
      UNROLLED for (int i = 0; i < kOwnRows; ++i) {
        UNROLLED for (int j = 0; j < kOwnColumns; ++j) sums[i][j] += of_rows[i / 4].at[i % 4] * of_columns[j / 4].at[j % 4];
      }
    }
  }

  result += group * product.result_group_stride + part * product.part_stride;
  UNROLLED for (int j = 0; j < kOwnColumns; ++j) {
    const int column_slot = 4 * (across + j / 4 * kThreadsAcross) + j % 4;
    if (first_column + held_by<kLanesAcross>(column_slot) >= product.columns.count) continue;
    const Entry column = columns[column_slot];
    UNROLLED for (int i = 0; i < kOwnRows; ++i) {
      const int row_slot = 4 * (down + i / 4 * kThreadsDown) + i % 4;
      const Entry row = rows[row_slot];
      bool exists = true;
      EACH_AXIS(a) exists &= is_within(row.at[a] + column.at[a] * product.result_steps[a], product.result_sizes[a]);
      if (exists) result[row.offsets[1] + column.offsets[1]] = sums[i][j] + biases[row_slot];
    }
  }
}
