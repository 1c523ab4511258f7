//! Prints the size ratio and speed of both levels for each file of a directory.
//!
//! usage: cargo bench -p rustnet-codec -- DIRECTORY [BLOCK_BYTES [simple|ll|ll128]]
//!
//! `benches/tensors/export.py` writes such files. With `ll` or `ll128`, each file is first laid out
//! in that protocol's lines.

use std::error::Error;
use std::hint::black_box;
use std::time::Duration;

use rustix::time::{ClockId, clock_gettime};
use rustnet_codec::{Decoder, Encoder, Level, MAX_BLOCK_BYTES};

const USAGE: &str =
    "usage: cargo bench -p rustnet-codec -- DIRECTORY [BLOCK_BYTES [simple|ll|ll128]]";
const PASS_COUNT: usize = 15;
const RANDOM_BYTES: usize = 8 << 20;

fn read_thread_cpu_time() -> Duration {
    clock_gettime(ClockId::ThreadCPUTime).try_into().expect("CPU time is not negative")
}

/// Returns the speed in GB/s of the median of `PASS_COUNT` passes over `total_bytes`.
fn measure_speed(total_bytes: usize, mut run_pass: impl FnMut()) -> f64 {
    let mut durations = [(); PASS_COUNT].map(|()| {
        let start_time = read_thread_cpu_time();
        run_pass();
        read_thread_cpu_time() - start_time
    });
    durations.sort();
    total_bytes as f64 / durations[PASS_COUNT / 2].as_nanos() as f64
}

/// Returns the table's cells for one level: ratio, encoding speed and decoding speed.
fn measure_level(tensor: &[u8], block_bytes: usize, level: Level) -> String {
    let (mut encoder, mut decoder) = (Encoder::new(), Decoder::new());
    let mut output = vec![0; block_bytes];
    let mut total_encoded_bytes = 0;
    let mut encoded_blocks = Vec::new();
    for block in tensor.chunks(block_bytes) {
        let encoded_bytes = encoder.encode_block(block, level, &mut output);
        total_encoded_bytes += encoded_bytes.unwrap_or(block.len());
        if let Some(encoded_bytes) = encoded_bytes {
            let encoded_block = output[..encoded_bytes].to_vec();
            decoder.decode_block(&encoded_block, &mut output[..block.len()]).unwrap();
            assert!(output[..block.len()] == *block, "a decoded block differs from its input");
            encoded_blocks.push((encoded_block, block.len()));
        }
    }
    let encode_speed = measure_speed(tensor.len(), || {
        for block in tensor.chunks(block_bytes) {
            black_box(encoder.encode_block(block, level, black_box(&mut output)));
        }
    });
    let decode_speed = measure_speed(encoded_blocks.iter().map(|block| block.1).sum(), || {
        for (encoded_block, decoded_bytes) in &encoded_blocks {
            decoder.decode_block(encoded_block, black_box(&mut output[..*decoded_bytes])).unwrap();
        }
    });
    let ratio = total_encoded_bytes as f64 / tensor.len() as f64;
    format!("{ratio:.3} | {encode_speed:6.1} | {decode_speed:6.1}")
}

fn insert_flags(tensor: &[u8], data_bytes: usize, flag: &[u8]) -> Vec<u8> {
    tensor.chunks_exact(data_bytes).flat_map(|line| line.iter().chain(flag)).copied().collect()
}

fn main() -> Result<(), Box<dyn Error>> {
    let mut arguments = std::env::args().skip(1).filter(|argument| argument != "--bench");
    let Some(input_directory) = arguments.next() else {
        // `cargo bench --workspace` and `cargo test --all-targets` pass no directory.
        eprintln!("{USAGE}");
        return Ok(());
    };
    let block_bytes = arguments.next().map_or(Ok(MAX_BLOCK_BYTES), |argument| argument.parse())?;
    if !(1..=MAX_BLOCK_BYTES).contains(&block_bytes) {
        return Err(format!("BLOCK_BYTES is {block_bytes}, not 1 to {MAX_BLOCK_BYTES}").into());
    }
    let protocol = arguments.next();

    let mut tensors = Vec::new();
    for entry in std::fs::read_dir(input_directory)? {
        let entry = entry?;
        tensors.push((entry.file_name().display().to_string(), std::fs::read(entry.path())?));
    }
    tensors.sort();
    let mut random_bytes = vec![0; RANDOM_BYTES];
    fastrand::Rng::with_seed(0).fill(&mut random_bytes);
    tensors.push(("random bytes".to_owned(), random_bytes));

    println!(
        "| File | Fast: ratio | encode GB/s | decode GB/s | Dense: ratio | encode GB/s | decode GB/s |"
    );
    println!("|---|---|---|---|---|---|---|");
    for (name, tensor) in tensors {
        let tensor = match protocol.as_deref() {
            None | Some("simple") => tensor,
            Some("ll") => insert_flags(&tensor, 4, &1u32.to_le_bytes()),
            Some("ll128") => insert_flags(&tensor, 120, &1u64.to_le_bytes()),
            Some(_) => return Err(USAGE.into()),
        };
        let [fast_cells, dense_cells] =
            [Level::Fast, Level::Dense].map(|level| measure_level(&tensor, block_bytes, level));
        println!("| {name:24} | {fast_cells} | {dense_cells} |");
    }
    Ok(())
}
