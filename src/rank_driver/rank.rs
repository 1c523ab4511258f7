//! One rank: its communicator, its buffers, and their expected contents.

use std::sync::Arc;

use anyhow::{Result, bail};

use super::device_buffer::DeviceBuffer;
use super::input::{InputSource, RandomInput, Sequence};
use super::nccl::{CollectiveOp, Communicator, DataType, OperationKind, ReduceOp};
use crate::tuner::Collective;

/// A launch that is verified reads its input from another offset than the previous launch, so that
/// a stale output is detected.
const INPUT_OFFSET_COUNT: usize = 16;
const INPUT_OFFSET_STEP_WORDS: usize = 128;

/// A rank in this process. Its methods are for the steps of a [`RankGroup`](super::RankGroup).
pub struct LocalRank {
    communicator: Communicator,
    /// The input and the output, each as long as `host_buffer`, and then one word for
    /// [`Self::all_reduce_max`].
    device_buffer: DeviceBuffer,
    rank: usize,
    rank_count: usize,
    input: Arc<dyn InputSource>,
    host_buffer: Vec<u32>,
    /// The input offset of the last launch of [`Self::run_with_new_input`].
    last_input_offset: usize,
}

impl LocalRank {
    /// Allocates buffers for collectives of up to `max_bytes`, and writes a pseudorandom input.
    pub(super) fn new(
        communicator: Communicator,
        rank: usize,
        rank_count: usize,
        max_bytes: usize,
    ) -> Result<Self> {
        let max_word_count = max_bytes / size_of::<u32>() + rank_count;
        let word_count = max_word_count.next_multiple_of(INPUT_OFFSET_STEP_WORDS)
            + INPUT_OFFSET_COUNT * INPUT_OFFSET_STEP_WORDS;
        let mut local_rank = Self {
            communicator,
            device_buffer: DeviceBuffer::new(2 * word_count + 1)?,
            rank,
            rank_count,
            input: Arc::new(RandomInput { rank_count }),
            host_buffer: vec![0; word_count],
            last_input_offset: 0,
        };
        local_rank.write_input()?;
        Ok(local_rank)
    }

    /// Replaces the input of later operations. Every rank must get the same `input`.
    pub fn set_input(&mut self, input: Arc<dyn InputSource>) -> Result<()> {
        self.input = input;
        self.write_input()
    }

    fn write_input(&mut self) -> Result<()> {
        self.input.fill_words(Sequence::RankInput(self.rank), 0, &mut self.host_buffer);
        Ok(self.device_buffer.write_words(0, &self.host_buffer)?)
    }

    /// The size of the communicator, over all processes.
    pub fn rank_count(&self) -> usize {
        self.rank_count
    }

    /// Returns an operation whose larger buffer has `word_count` words, at input offset 0.
    pub fn build_operation(&self, kind: OperationKind, word_count: usize) -> CollectiveOp {
        let output_offset = self.host_buffer.len();
        CollectiveOp {
            kind,
            reduction: ReduceOp::Sum,
            data_type: self.input.data_type(),
            input_offset: 0,
            output_offset,
            word_count,
        }
    }

    /// Launches `operation` `iteration_count` times, and waits for the stream.
    pub fn run_operation(&mut self, operation: CollectiveOp, iteration_count: usize) -> Result<()> {
        for _ in 0..iteration_count {
            self.communicator.launch_operation(&self.device_buffer, operation)?;
        }
        Ok(self.device_buffer.synchronize_stream()?)
    }

    /// As [`Self::run_operation`], but each launch has the next input offset, which is never 0.
    /// [`Self::verify_output`] checks the last launch.
    pub fn run_with_new_input(
        &mut self,
        operation: CollectiveOp,
        iteration_count: usize,
    ) -> Result<()> {
        const MAX_INPUT_OFFSET: usize = (INPUT_OFFSET_COUNT - 1) * INPUT_OFFSET_STEP_WORDS;
        for _ in 0..iteration_count {
            let input_offset = self.last_input_offset % MAX_INPUT_OFFSET + INPUT_OFFSET_STEP_WORDS;
            self.last_input_offset = input_offset;
            let operation = CollectiveOp { input_offset, ..operation };
            self.communicator.launch_operation(&self.device_buffer, operation)?;
        }
        Ok(self.device_buffer.synchronize_stream()?)
    }

    /// Sets every bit of the output of `operation`.
    pub fn poison_output(&mut self, operation: CollectiveOp) -> Result<()> {
        let words = &mut self.host_buffer[..operation.word_count];
        words.fill(u32::MAX);
        Ok(self.device_buffer.write_words(operation.output_offset, words)?)
    }

    /// Compares every word of the output of [`Self::run_with_new_input`] with its expected value.
    pub fn verify_output(&mut self, operation: CollectiveOp) -> Result<()> {
        let Self { rank, rank_count, last_input_offset: input_offset, .. } = *self;
        let words_per_rank = operation.word_count / rank_count;
        let rank_offset = input_offset + rank * words_per_rank;
        let output = &mut self.host_buffer[..operation.word_count];
        self.device_buffer.read_words(operation.output_offset, output)?;
        let input = &*self.input;
        // Chunk `peer` of the output is that rank's input from `first_index`.
        let find_chunk_mismatch = |first_index| {
            (0..rank_count).find_map(|peer| {
                let chunk = &output[peer * words_per_rank..][..words_per_rank];
                let index = input.find_mismatch(Sequence::RankInput(peer), first_index, chunk)?;
                Some(peer * words_per_rank + index)
            })
        };
        let mismatch_index = match operation.kind {
            OperationKind::Collective(Collective::Reduce) if rank != 0 => None,
            OperationKind::Collective(Collective::Reduce | Collective::AllReduce) => {
                input.find_mismatch(Sequence::Sum, input_offset, output)
            }
            OperationKind::Collective(Collective::Broadcast) => {
                input.find_mismatch(Sequence::RankInput(0), input_offset, output)
            }
            OperationKind::Collective(Collective::ReduceScatter) => {
                input.find_mismatch(Sequence::Sum, rank_offset, &output[..words_per_rank])
            }
            OperationKind::Collective(Collective::AllGather) => find_chunk_mismatch(input_offset),
            OperationKind::AllToAll => find_chunk_mismatch(rank_offset),
            OperationKind::SendRecv => {
                let previous_rank = (rank + rank_count - 1) % rank_count;
                input.find_mismatch(Sequence::RankInput(previous_rank), input_offset, output)
            }
        };
        match mismatch_index {
            Some(index) => bail!("rank {rank} got a wrong result at word {index}"),
            None => Ok(()),
        }
    }

    /// Returns the maximum of all ranks' values, which must not be negative. It is also a barrier.
    pub fn all_reduce_max(&mut self, value: f32) -> Result<f32> {
        let (offset, mut words) = (2 * self.host_buffer.len(), [value.to_bits()]);
        self.device_buffer.write_words(offset, &words)?;
        let operation = CollectiveOp {
            kind: OperationKind::Collective(Collective::AllReduce),
            reduction: ReduceOp::Max,
            data_type: DataType::Uint32,
            input_offset: offset,
            output_offset: offset,
            word_count: 1,
        };
        self.run_operation(operation, 1)?;
        self.device_buffer.read_words(offset, &mut words)?;
        Ok(f32::from_bits(words[0]))
    }
}
