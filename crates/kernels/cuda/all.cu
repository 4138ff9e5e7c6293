// The one module that a worker loads.

#include "attention.cu"
#include "packed.cu"
#include "rope.cu"
#include "rows.cu"
#include "sample.cu"
