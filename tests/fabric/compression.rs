//! TCP compression through the C ABI. Each case has a loopback interface of its own, whose counters
//! show what crossed the wire.

use std::fs;

use rustnet_host::{NetContext, RegisteredBuffer};
use rustnet_test::{Env, Host, TestCase, TestComm, wait_until};

use crate::namespaces::{enter_network_namespace, run_shell};

const KIB: usize = 1 << 10;
const MIB: usize = 1 << 20;
/// Around the limits of a block, a stripe and a replay copy, and odd.
const MESSAGE_SIZES: [usize; 12] = [
    0,
    1,
    511,
    512,
    4 * KIB,
    5001,
    64 * KIB - 16,
    64 * KIB,
    128 * KIB,
    128 * KIB + 2,
    300_007,
    MIB + 128,
];

/// What a message holds.
#[derive(Clone, Copy)]
enum Content {
    /// bf16 values whose exponents have a geometric distribution, as those of gradients do.
    Bfloat16,
    /// The same in LL lines.
    LlLines,
    /// Runs of those, of zeros and of random bytes.
    Mixed,
    Random,
}

impl Content {
    fn generate_bytes(self, byte_count: usize, rng: &mut fastrand::Rng) -> Vec<u8> {
        let mut bytes = vec![0; byte_count];
        rng.fill(&mut bytes);
        match self {
            Self::Random => {}
            Self::Bfloat16 => {
                for value in bytes.as_chunks_mut::<2>().0 {
                    let exponent = 120 - rng.u16(..).leading_zeros() as u16;
                    *value = (u16::from_le_bytes(*value) & 0x807f | exponent << 7).to_le_bytes();
                }
            }
            Self::LlLines => {
                bytes = Self::Bfloat16.generate_bytes(byte_count, rng);
                let flag = rng.u32(1..).to_le_bytes();
                bytes
                    .as_chunks_mut::<8>()
                    .0
                    .iter_mut()
                    .for_each(|word| word[4..].copy_from_slice(&flag));
            }
            Self::Mixed => {
                for run in bytes.chunks_mut(100 * KIB) {
                    match rng.u8(..3) {
                        0 => run.fill(0),
                        1 => run.copy_from_slice(&Self::Bfloat16.generate_bytes(run.len(), rng)),
                        _ => {}
                    }
                }
            }
        }
        bytes
    }
}

/// Both ends of a connection on this thread.
struct Pair {
    net: NetContext,
    sender: TestComm,
    receiver: TestComm,
    send_region: RegisteredBuffer,
    recv_region: RegisteredBuffer,
}

impl Pair {
    /// `script` runs in the new namespace.
    fn connect_in_namespace(host: &Host, script: &str) -> Self {
        enter_network_namespace();
        run_shell(script);
        let net = host.open_plugin(None).init().unwrap();
        let (sender, receiver) = TestComm::connect_pair(&net, 0, 0);
        let send_region = sender.allocate_region(2 * MIB, 0);
        let recv_region = receiver.allocate_region(2 * MIB, 0);
        Self { net, sender, receiver, send_region, recv_region }
    }

    /// Transfers `bytes`, and checks that they arrive exactly and that the next byte is untouched.
    fn transfer_bytes(&self, bytes: &[u8], is_gpu_polled: bool) {
        let Self { net, sender, receiver, .. } = self;
        let (send_region, recv_region) =
            (self.send_region.slice(0, bytes.len()), self.recv_region.slice(0, bytes.len() + 1));
        send_region.buffer.write_bytes(bytes);
        recv_region.buffer.write_bytes(&vec![0xa5; bytes.len() + 1]);
        let recv_request = if is_gpu_polled {
            net.irecv_polled(receiver.comm, recv_region, 0).unwrap().unwrap()
        } else {
            receiver.post_request(recv_region, 0)
        };
        let mut requests = vec![sender.post_request(send_region, 0), recv_request];
        wait_until("both requests", || {
            requests.retain(|request| net.test(*request).unwrap().is_none());
            requests.is_empty().then_some(())
        });
        let is_exact = recv_region.buffer.read_bytes() == [bytes, &[0xa5]].concat();
        assert!(is_exact, "a message of {} bytes differs", bytes.len());
    }

    /// Returns the wire bytes for each payload byte, over messages of `message_sizes`.
    fn measure_wire_ratio(
        &self,
        content: Content,
        message_sizes: &[usize],
        is_gpu_polled: bool,
    ) -> f64 {
        let (mut rng, start_bytes) = (fastrand::Rng::with_seed(7), read_loopback_bytes());
        for &message_bytes in message_sizes {
            self.transfer_bytes(&content.generate_bytes(message_bytes, &mut rng), is_gpu_polled);
        }
        (read_loopback_bytes() - start_bytes) as f64 / message_sizes.iter().sum::<usize>() as f64
    }
}

fn read_loopback_bytes() -> u64 {
    fs::read_to_string("/sys/class/net/lo/statistics/tx_bytes").unwrap().trim().parse().unwrap()
}

fn check_forced_level(host: &Host) {
    let pair = Pair::connect_in_namespace(host, "");
    for is_gpu_polled in [false, true] {
        for (content, max_ratio) in [
            (Content::Bfloat16, 0.85),
            (Content::LlLines, 0.55),
            (Content::Mixed, 0.95),
            (Content::Random, 1.1),
        ] {
            let wire_ratio = pair.measure_wire_ratio(content, &MESSAGE_SIZES, is_gpu_polled);
            assert!(wire_ratio < max_ratio, "wire ratio {wire_ratio}, limit {max_ratio}");
        }
    }
}

/// Returns the wire ratio of bf16 on a link of 200 Mb/s, once the level has settled.
fn measure_slow_link_wire_ratio(host: &Host) -> f64 {
    let script = "ip link set lo mtu 1500; \
                  tc qdisc add dev lo root tbf rate 200mbit burst 16k limit 8m || exit 77";
    let pair = Pair::connect_in_namespace(host, script);
    pair.measure_wire_ratio(Content::Bfloat16, &[MIB; 6], false);
    pair.measure_wire_ratio(Content::Bfloat16, &[MIB; 4], false)
}

pub fn list_cases() -> Vec<TestCase> {
    let mut cases = Vec::new();
    for (fixture_name, thread_count) in [("main_stream", None), ("data_streams", Some(2))] {
        let mut add_case = |name: &str, mode: &str, body: fn(&Host)| {
            let mut env = Env::default().set("NCCL_RUSTNET_COMPRESSION", mode);
            if let Some(thread_count) = thread_count {
                env = env.set("NCCL_SOCKET_NTHREADS", thread_count);
            }
            cases.push(
                TestCase::new(format!("compression::{fixture_name}::{name}")).with_host(env, body),
            );
        };
        add_case("fast_level_is_exact_and_smaller", "fast", check_forced_level);
        add_case("dense_level_is_exact_and_smaller", "Dense", check_forced_level);
        add_case("slow_link_enables_compression", "auto", |host| {
            let wire_ratio = measure_slow_link_wire_ratio(host);
            assert!(wire_ratio < 0.85, "wire ratio {wire_ratio}");
        });
        add_case("off_sends_raw_bytes_on_a_slow_link", "off", |host| {
            let wire_ratio = measure_slow_link_wire_ratio(host);
            assert!(wire_ratio > 1.0, "wire ratio {wire_ratio}");
        });
        add_case("unlimited_loopback_does_not_enable_compression", "auto", |host| {
            let message_sizes = [[8 * KIB; 200].as_slice(), &[MIB; 10]].concat();
            let wire_ratio = Pair::connect_in_namespace(host, "").measure_wire_ratio(
                Content::LlLines,
                &message_sizes,
                false,
            );
            assert!(wire_ratio > 0.95, "wire ratio {wire_ratio}");
        });
    }
    cases
}
