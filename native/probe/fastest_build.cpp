// CMake runs this to learn which build a source install should compile.
#include <cstdio>

#include "probe/builds.h"

int main() { std::fputs(stridewise::runnable_builds().front(), stdout); }
