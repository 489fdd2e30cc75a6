// The kernels, written once on compiler vector types. An isa_*.cpp file includes this inside its
// own namespace, after defining HAFRAME_VECTOR_BYTES.
namespace {

// clang-format off
#include "simd.h"
#include "functions.h"
#include "storage.h"
#include "schedule.h"
#include "row_loss.h"
#include "pack.h"
#include "sweeps.h"
#include "tree_product.h"
#include "top.h"
#include "shard.h"
#include "targets.h"
#include "piece_read.h"
#include "piece_write.h"
#include "tree_loss.h"
#include "dense_rows.h"
#include "scale_rows.h"
#include "affine.h"
#include "panels.h"
#include "draws.h"
// clang-format on

}  // namespace

const Kernels kKernels = {tree_loss,   shard_top, tree_product, dense_rows,  scale_rows, gather,   scatter,
                          add_product, gram,      draw,         kPanelBytes, kStrip,     kTileRows};
