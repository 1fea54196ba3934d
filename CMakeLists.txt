cmake_minimum_required(VERSION 3.21)
project(stridewise LANGUAGES CXX)

if(MSVC) # Its options differ, and it has no vector extensions.
  message(FATAL_ERROR " stridewise needs GCC 11, Clang 14 or later, and cannot be built with MSVC or clang-cl.")
elseif((CMAKE_CXX_COMPILER_ID STREQUAL "GNU" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 11)
       OR (CMAKE_CXX_COMPILER_ID STREQUAL "Clang" AND CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR " stridewise needs GCC 11, Clang 14 or later, but ${CMAKE_CXX_COMPILER} is version "
                      "${CMAKE_CXX_COMPILER_VERSION}. Set CXX to a newer compiler.") # The space keeps it on one line.
endif()

set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_STANDARD_REQUIRED ON)
set(CMAKE_CXX_SCAN_FOR_MODULES OFF)
set(CMAKE_POSITION_INDEPENDENT_CODE ON)
set(CMAKE_CXX_VISIBILITY_PRESET hidden)

if(CMAKE_SYSTEM_PROCESSOR MATCHES "x86_64|AMD64")
  set(all_isas baseline avx2 avx512)
  set(isa_baseline 16 16 -O1) # Only processors from before 2013 run it, so it is built for a short build.
  # GCC clears and copies a coordinate with `rep`, which takes longer to start than a row takes to stage.
  foreach(call memset memcpy)
    add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-m${call}-strategy=vector_loop:512:noalign$<COMMA>libcall:-1:noalign>")
  endforeach()
else()
  set(all_isas baseline)
  set(isa_baseline 16 32)
endif()
set(STRIDEWISE_ISAS all CACHE STRING "Builds of the core: all, native, or any of baseline, avx2, avx512 and wide")
option(STRIDEWISE_SANITIZE "Check addresses and undefined behaviour" OFF)
option(STRIDEWISE_PYTHON "Build the Python modules, and not only the core" ON)

# As for the baseline: vector bytes, vector registers, then compiler flags. "wide" has AVX-512's tiles but runs anywhere.
set(isa_avx2 32 16 -mavx2 -mfma)
set(isa_avx512 64 32 -mavx2 -mfma -mavx512f -mavx512vl -mavx512dq -mavx512bw -mprefer-vector-width=512)
set(isa_wide 64 32 -O1)

string(REPLACE "," ";" isas "${STRIDEWISE_ISAS}")
if(isas STREQUAL "all" OR (isas STREQUAL "native" AND CMAKE_CROSSCOMPILING))
  set(isas ${all_isas})
elseif(isas STREQUAL "native")
  try_run(failed compiled "${CMAKE_BINARY_DIR}" "${CMAKE_SOURCE_DIR}/native/probe/fastest_build.cpp"
          CMAKE_FLAGS "-DINCLUDE_DIRECTORIES=${CMAKE_SOURCE_DIR}/native" RUN_OUTPUT_VARIABLE isas
          COMPILE_OUTPUT_VARIABLE log)
  if(NOT compiled OR NOT failed EQUAL 0)
    message(FATAL_ERROR "Could not ask the processor what it runs. Set STRIDEWISE_ISAS=all.\n${log}")
  endif()
endif()
foreach(isa IN LISTS isas)
  if(NOT isa IN_LIST all_isas AND NOT isa STREQUAL "wide")
    list(JOIN all_isas ", " known)
    message(FATAL_ERROR " STRIDEWISE_ISAS names ${isa}, but must be all, native or a list of ${known}.")
  endif()
endforeach()
message(STATUS "Builds of the core: ${isas}")

# The hot loops are unrolled and vectorised by hand, so -O3 would only lengthen the build.
set(CMAKE_CXX_FLAGS_RELEASE "-O2 -DNDEBUG")
add_compile_options(-Wall -Wextra -Wno-psabi -ffp-contract=fast -fno-math-errno -fno-trapping-math)
add_compile_options($<$<CXX_COMPILER_ID:GNU>:-Wno-subobject-linkage>) # GCC takes the sources of a unit for headers.
# They are inlined by hand too. Inlining the planning code as well took a fifth of the build.
add_compile_options("$<$<CXX_COMPILER_ID:GNU>:-fno-inline-functions;--param=max-inline-insns-single=25;--param=ggc-min-heapsize=400000>")
include_directories(native)

file(GLOB runtime_sources CONFIGURE_DEPENDS native/runtime/*.cpp)
file(GLOB binding_sources CONFIGURE_DEPENDS native/python/*.cpp)
file(GLOB_RECURSE vector_sources CONFIGURE_DEPENDS native/*.cpp)
list(FILTER vector_sources EXCLUDE REGEX "/native/(probe|python|runtime)/[^/]*$")
list(FILTER binding_sources EXCLUDE REGEX "/(detect|entry).cpp$")

# Each folder is compiled as one unit. Parsing the standard headers once per file took a third of the build.
foreach(source IN LISTS vector_sources)
  cmake_path(GET source PARENT_PATH folder)
  cmake_path(GET folder FILENAME group)
  set_source_files_properties(${source} PROPERTIES UNITY_GROUP ${group})
endforeach()

if(STRIDEWISE_PYTHON)
  find_package(Python 3.11 REQUIRED COMPONENTS Interpreter Development.Module)
  execute_process(COMMAND "${Python_EXECUTABLE}" -m nanobind --cmake_dir
                  OUTPUT_VARIABLE nanobind_ROOT OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
  find_package(nanobind CONFIG REQUIRED)
  nanobind_add_module(detect FREE_THREADED NB_SUPPRESS_WARNINGS native/python/detect.cpp)
  install(TARGETS detect LIBRARY DESTINATION stridewise/backends/cpu/builds)
  get_target_property(nanobind_library detect LINK_LIBRARIES) # Its name depends on the Python.
endif()

# Set only now, so that nanobind's own library is the same in every build.
if(STRIDEWISE_SANITIZE)
  add_compile_options(-Og --param=asan-instrumentation-with-call-threshold=0 -g1 -fsanitize=address,undefined -fno-sanitize-recover=all -fno-omit-frame-pointer)
  add_compile_definitions(STRIDEWISE_SANITIZE)
  add_link_options(-fsanitize=address,undefined)
endif()

find_package(Threads REQUIRED)
add_library(runtime OBJECT ${runtime_sources})
if(STRIDEWISE_PYTHON)
  add_library(bindings OBJECT ${binding_sources})
  target_link_libraries(bindings PRIVATE ${nanobind_library})
endif()

# Each instruction set is a module of its own, so that the linker cannot hand one of them an inline
# function that was compiled for another.
foreach(isa IN LISTS isas)
  set(flags ${isa_${isa}})
  list(POP_FRONT flags vector_bytes registers)
  add_library(core_${isa} OBJECT ${vector_sources})
  set_target_properties(core_${isa} PROPERTIES UNITY_BUILD ON UNITY_BUILD_MODE GROUP)
  target_compile_options(core_${isa} PRIVATE ${flags})
  target_compile_definitions(core_${isa} PUBLIC STRIDEWISE_VECTOR_BYTES=${vector_bytes} STRIDEWISE_REGISTERS=${registers})
  if(STRIDEWISE_PYTHON)
    nanobind_add_module(${isa} FREE_THREADED NB_SUPPRESS_WARNINGS native/python/entry.cpp)
    target_compile_definitions(${isa} PRIVATE STRIDEWISE_ISA=${isa})
    target_link_libraries(${isa} PRIVATE bindings runtime core_${isa} Threads::Threads)
    install(TARGETS ${isa} LIBRARY DESTINATION stridewise/backends/cpu/builds)
  endif()
endforeach()
