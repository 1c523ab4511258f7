//! Self-tests that disable GPUDirect or NVLS where a GPU, driver or fabric fault would fail the job.

pub mod gpudirect;
pub mod nvls;
