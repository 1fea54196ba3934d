// The functions of whole bundles that gates and softmaxes use, looked up once.
#pragma once

#include "fused/functions.h"

namespace stridewise {

template <class T>
VectorFunction<T>* const kSigmoid = find_function<T>("sigmoid");
template <class T>
VectorFunction<T>* const kTanh = find_function<T>("tanh");
template <class T>
VectorFunction<T>* const kExp = find_function<T>("exp");
template <class T>
VectorFunction<T>* const kExpm1 = find_function<T>("expm1");
template <class T>
VectorFunction<T>* const kLog1p = find_function<T>("log1p");

}  // namespace stridewise
