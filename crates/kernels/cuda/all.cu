// The one module that a worker loads.

#include "attention.cu"
#include "experts.cu"
#include "low_rank.cu"
#include "packed.cu"
#include "prefill.cu"
#include "product.cu"
#include "rope.cu"
#include "rows.cu"
#include "sample.cu"
