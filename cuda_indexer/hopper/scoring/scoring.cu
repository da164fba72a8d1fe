// The two scorers are built together, since a step may need either.

#include "scoring/decode.cuh"
#include "scoring/general.cuh"
