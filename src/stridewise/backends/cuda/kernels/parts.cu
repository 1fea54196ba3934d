// The last step of a sum that was dealt out to several blocks.

// `partial` is contiguous, (parts, count). Each total is shared among `rows` threads, a power of two.
extern "C" __global__ void add_parts(const T* partial, T* totals, Index count, Index parts, Index rows) {
  __shared__ double shared[kBlockThreads];
  Index row = threadIdx.x;
  const Index lanes = kBlockThreads / rows, lane = take_digit(row, lanes), own = Index(blockIdx.x) * lanes + lane;
  double total = 0;
  for (Index part = row; part < parts && own < count; part += rows) total += partial[part * count + own];
  shared[threadIdx.x] = total;
  __syncthreads();
  if (row || own >= count) return;
  for (Index other = 1; other < rows; ++other) total += shared[other * lanes + lane];
  totals[own] = T(total);
}
