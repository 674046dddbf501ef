// Everything that is compiled once for each instruction set. `kLanes` is the number of floats in a vector.
#include "vector.h"
#include "product.h"
#include "cells.h"
#include "recurrent.h"
#include "conv.h"

constexpr Kernels kKernels = {cell_kept_size, cell_forward, cell_backward, conv_forward, conv_backward};
