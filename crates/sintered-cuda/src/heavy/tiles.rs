//! How a tiled kernel stores and multiplies its factors. `tiles.cuh` is the kernels' side.

use std::fmt::Display;

use sintered_ir::DType;
use sintered_ir::backend::NoKernel;
use sintered_ir::op::Precision;

use super::common;
use crate::driver::Hardware;
use crate::recipe::VECTOR_BYTES;

#[derive(Clone, Copy)]
pub struct TileFormat {
    /// What the factors are stored as.
    pub factors: DType,
    pub output: DType,
    pub tensor_cores: bool,
}

impl TileFormat {
    pub fn new(hardware: Hardware, precision: Precision) -> Result<Self, NoKernel> {
        NoKernel::unless(precision.accumulator == DType::F32, "the CUDA kernel sums only in f32")?;
        let tensor_cores = precision.tf32 || precision.operands != DType::F32;
        let has_instructions = !tensor_cores || hardware.arch >= 80;
        NoKernel::unless(has_instructions, "TF32 and 16-bit factors need compute capability 8.0")?;
        Ok(Self { factors: precision.operands, output: precision.output, tensor_cores })
    }

    /// As [`TileFormat::new`], if the factors are `stored` as they are rounded. After a refusal the caller converts
    /// them with maps, which a plan can fuse, and share between the forward and the backward pass.
    pub fn for_stored(hardware: Hardware, precision: Precision, stored: DType) -> Result<Self, NoKernel> {
        let format = Self::new(hardware, precision)?;
        NoKernel::unless(
            format.factors == stored,
            "the factors are not stored in the format that they are rounded to",
        )?;
        Ok(format)
    }

    /// The elements that one copy to shared memory moves.
    pub fn chunk(self) -> usize {
        VECTOR_BYTES / self.factors.size()
    }

    /// A whole source: `tiles.cuh` and then `text`, for blocks of `threads` that keep `stages` tiles in shared memory.
    pub fn source(self, [threads, stages]: [usize; 2], text: &str, defines: &[(&str, &dyn Display)]) -> String {
        let mma_suffix = match self.factors {
            DType::F32 => "\"m16n8k8.row.col.f32.tf32.tf32.f32\"".into(),
            half => format!("\"m16n8k16.row.col.f32.{half}.{half}.f32\""),
        };
        let pair_type = format!("\"{}x2\"", self.factors);
        let mut defines = defines.to_vec();
        defines.extend([("Out", &self.output as &dyn Display), ("TENSOR_CORES", &self.tensor_cores)]);
        defines.extend([("THREADS", &threads as &dyn Display), ("STAGES", &stages)]);
        defines.extend(self.tensor_cores.then_some(("MMA", &mma_suffix as &dyn Display)));
        defines.extend((self.factors != DType::F32).then_some(("HALVES", &pair_type as &dyn Display)));
        let (emulated, real) = (include_str!("emulated.cuh"), include_str!("instructions.cuh"));
        let parts = ["#ifdef __CUDA_SIM__\n", emulated, "#else\n", real, "#endif\n", include_str!("tiles.cuh"), text];
        common::source(self.factors, &parts, &defines)
    }
}

/// How many tiles of this many bytes to keep in flight: from 2 to 4, and few enough for two blocks on a multiprocessor.
pub fn pipeline_stages(hardware: Hardware, bytes: usize) -> usize {
    (hardware.shared_bytes / 2 / bytes).clamp(2, 4)
}
