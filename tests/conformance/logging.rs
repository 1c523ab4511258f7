//! Each warning and error is shown once at every `NCCL_DEBUG` level, as is the start-up line.

use std::sync::Barrier;
use std::{io, thread};

use rustnet_test::{Env, Host, TestCase, gpu, make_infiniband_hca, make_roce_hca};

use crate::fixture::{Fixture, HostConfig, Path};
use crate::settings::transfer_sample;

pub fn list_cases() -> Vec<TestCase> {
    let make_two_nic_env =
        || Env::default().with_nics([make_infiniband_hca(0, 0), make_infiniband_hca(0, 1)]);
    let fallback_configs = [
        HostConfig::with_nics([make_infiniband_hca(0, 0)]),
        HostConfig::with_nics([make_roce_hca(1, 0)]),
    ]
    .map(|config| HostConfig { env: config.env.unset("NCCL_DEBUG"), ..config });
    vec![
        make_startup_line_case(
            "rdma",
            make_two_nic_env(),
            false,
            &["mlx5_0", "mlx5_1", "RDMA", "GPUDirect off"],
        ),
        make_startup_line_case(
            "gpudirect",
            make_two_nic_env().with_mock_gpu(),
            true,
            &["RDMA", "GPUDirect on"],
        ),
        make_startup_line_case("tcp", Env::default(), false, &["lo", "TCP", "GPUDirect off"]),
        TestCase::new("logging::quiet_prints_no_line")
            .with_host(
                make_two_nic_env().unset("NCCL_DEBUG").set("NCCL_RUSTNET_QUIET", 1),
                |host| {
                    host.open_plugin(None).init().unwrap();
                },
            )
            .check_output(|outputs| assert_eq!(outputs[0].stderr, "")),
        TestCase::new("logging::an_error_reaches_a_separate_stderr")
            .with_host(Env::default(), |host| _ = host.open_plugin(None).init().unwrap().listen(41))
            .check_output(|outputs| assert_eq!(outputs[0].stderr.matches("device 41").count(), 1)),
        TestCase::new("logging::fields_follow_the_message_with_their_names")
            .with_host(Env::default().unset("NCCL_DEBUG"), |_| {
                rustnet::log::install_logger(None);
                tracing::warn!(qpn = 5, "x");
                tracing::warn!(qpn = 5, peer = %"a\nb", "{} failed", "write");
                tracing::warn!(qpn = 6);
            })
            .check_output(|outputs| {
                let expected_text =
                    "rustnet: x qpn=5\nrustnet: write failed qpn=5 peer=a\\nb\nrustnet: qpn=6\n";
                assert_eq!(outputs[0].stderr, expected_text);
            }),
        TestCase::new("logging::calls_in_a_forked_child_log_once")
            .with_host(Env::default(), call_after_fork)
            .check_output(|outputs| {
                assert_eq!(outputs[0].stderr.matches("called in a forked child").count(), 1);
            }),
        make_logged_once_case(None),
        make_logged_once_case(Some("VERSION")),
        make_logged_once_case(Some("WARN")),
        make_logged_once_case(Some("INFO")),
        Fixture::new("mixed", Path::Tcp, fallback_configs)
            .make_two_host_case("falling_back_to_tcp_warns_once", |context| {
                (0..3).for_each(|_| transfer_sample(context))
            })
            .check_output(|outputs| {
                let lines = outputs[0].stderr.lines().filter(|line| !line.contains("version"));
                assert_eq!(lines.filter(|line| line.contains("TCP")).count(), 1);
            }),
    ]
}

/// Forks while another thread holds the lock of `Stderr`, which the child can never acquire.
fn call_after_fork(host: &Host) {
    let net = host.open_plugin(None).init().unwrap();
    // The fork handler is installed with the plugin's first descriptor.
    let _listener = net.listen(0).unwrap();
    let (barrier, mut wait_status) = (Barrier::new(2), -1);
    thread::scope(|scope| {
        scope.spawn(|| {
            let _stderr_lock = io::stderr().lock();
            barrier.wait();
            barrier.wait();
        });
        barrier.wait();
        // SAFETY: the child calls only the plugin, and exits without running exit handlers.
        unsafe {
            match libc::fork() {
                0 => {
                    libc::alarm(20);
                    libc::_exit((0..3).filter(|_| net.listen(0).is_ok()).count() as i32)
                }
                child_pid => libc::waitpid(child_pid, &raw mut wait_status, 0),
            };
        }
        barrier.wait();
    });
    assert_eq!(wait_status, 0);
}

fn make_startup_line_case(
    name: &str,
    env: Env,
    has_gpu: bool,
    expected_substrings: &'static [&str],
) -> TestCase {
    let case = TestCase::new(format!("logging::startup_line_describes_{name}"));
    let case = case.with_host(env.unset("NCCL_DEBUG"), move |host| {
        if has_gpu {
            gpu::init_cuda();
        }
        // Two communicators log only one line.
        (0..2).for_each(|_| _ = host.open_plugin(None).init().unwrap());
    });
    case.check_output(move |outputs| {
        let line = &outputs[0].stderr;
        assert_eq!(line.lines().count(), 1);
        assert!(line.starts_with(concat!("rustnet: version ", env!("CARGO_PKG_VERSION"), " on ")));
        assert!(expected_substrings.iter().all(|substring| line.contains(substring)));
    })
}

/// Triggers a warning and an error, and counts them in the output shown at `level`.
fn make_logged_once_case(level: Option<&'static str>) -> TestCase {
    let env = Env::default().set("NCCL_SOCKET_IFNAME", "=lo,%n\nforged").unset("NCCL_DEBUG");
    let env = level.into_iter().fold(env, |env, level| env.set("NCCL_DEBUG", level));
    let case = TestCase::new(format!("logging::logged_once_at_{}", level.unwrap_or("no_level")));
    let case = case.with_host(env, |host| {
        // Merge NCCL's output and stderr, as a terminal does.
        rustix::stdio::dup2_stderr(std::io::stdout()).unwrap();
        let [_, net] = [(); 2].map(|()| host.open_plugin(None).init().unwrap());
        net.listen(41).unwrap_err();
    });
    case.check_output(move |outputs| {
        let log_text = &outputs[0].stdout;
        let is_shown = |line: &&str| match line.split(' ').next() {
            Some("INFO") => level == Some("INFO"),
            Some("WARN") => matches!(level, Some("INFO" | "WARN")),
            _ => true,
        };
        let shown_lines = Vec::from_iter(log_text.lines().filter(is_shown));
        for expected_substring in ["`%n\\nforged` matches none", "device 41", "rustnet: version"] {
            assert_eq!(
                shown_lines.iter().filter(|line| line.contains(expected_substring)).count(),
                1,
                "{expected_substring}"
            );
        }
        // PyTorch shows NCCL's last WARN as the cause of a failure, so only the error may be one.
        let errors = Vec::from_iter(log_text.lines().filter(|line| line.starts_with("WARN ")));
        assert!(matches!(errors[..], [error] if error.contains("device 41")));
    })
}
