//! Snapshot permissions, clean-up of stale files, and directories that cannot be written.

use std::fs::{self, File, Permissions};
use std::os::unix::fs::{MetadataExt, PermissionsExt, lchown, symlink};
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::thread;
use std::time::{Duration, SystemTime};

use rustix::process::{Resource, Rlimit, geteuid, getrlimit, setrlimit};
use rustnet_host::log;
use rustnet_test::{Env, Host, TestCase};
use serde_json::Value;

use crate::metrics::transfer_across_failover;
use crate::namespaces::{enter_network_namespace, run_shell};
use crate::{
    assert_contains, connect_to_peer, list_processes, make_rdma_env, make_top_command, run_command,
    transfer_loopback, wait_for_local_snapshot, wait_until_with_poll_delay,
};
use crate::{get_stats_directory, init_plugin};

const OTHER_UID: u32 = 54321;

pub fn list_cases() -> Vec<TestCase> {
    let make_case_with_env = |name: &str, env, body: fn(&Host)| {
        TestCase::new(format!("directory::{name}")).with_host(env, body)
    };
    let make_case = |name, body| make_case_with_env(name, Env::default(), body);
    let require_root = |case: TestCase| {
        case.ignore_if(!geteuid().is_root(), "acting as another user requires root")
    };
    let make_group_env = |group: &str| Env::default().set("NCCL_RUSTNET_STATS_GROUP", group);
    let path_below_file_env = Env::default().set("NCCL_RUSTNET_STATS_DIR", "/dev/null/stats");
    vec![
        make_case_with_env(
            "unknown_group_keeps_mode_0600",
            make_group_env("no such group"),
            |host| {
                init_plugin(host);
                assert_warned_once("is not a known group name");
                assert_eq!(wait_for_snapshot_path().metadata().unwrap().mode() & 0o777, 0o600);
            },
        ),
        require_root(make_case("default_mode_denies_other_users", |host| {
            assert!(!can_other_user_read(host, 0))
        })),
        require_root(make_case_with_env("stats_group_can_read", make_group_env("54322"), |host| {
            rustix::process::umask(0o077.into());
            assert!(can_other_user_read(host, 54322) && !can_other_user_read(host, OTHER_UID));
        })),
        require_root(make_case("foreign_symlink_is_not_followed", check_foreign_symlink)),
        make_case("tilde_expands_to_home", |host| {
            init_plugin(host);
            wait_for_snapshot_path();
            let (home_directory, stats_directory) =
                (get_stats_directory().with_file_name(""), get_stats_directory());
            let tilde_path = format!("~/{}", stats_directory.file_name().unwrap().display());
            let mut top_command = make_top_command(&[]);
            top_command.env("HOME", home_directory).env("NCCL_RUSTNET_STATS_DIR", tilde_path);
            assert_contains(&run_command(&mut top_command).1, &["1 running"]);
        }),
        make_case("invalid_files_are_skipped", check_invalid_files),
        make_case("clean_exit_removes_snapshot", |host| {
            let _connections = transfer_loopback(&init_plugin(host), 8);
            host.peer().wait_at_barrier("running");
            host.peer().wait_at_barrier("checked");
        })
        .with_host(Env::default(), |host| {
            host.peer().wait_at_barrier("running");
            assert_eq!(list_files().len(), 1);
            host.peer().wait_at_barrier("checked");
            host.peer().wait_for_exit();
            wait_until_with_poll_delay("its exit handler", || {
                list_files().is_empty().then_some(())
            });
        }),
        make_case_with_env(
            "stats_off_creates_no_directory",
            Env::default().set("NCCL_RUSTNET_STATS", "off"),
            |host| {
                let (sender, receiver) = transfer_loopback(&init_plugin(host), 8);
                sender.close_comm();
                receiver.close_comm();
                assert!(!get_stats_directory().exists());
            },
        ),
        make_case("stale_snapshot_count_is_bounded", check_stale_snapshots),
        make_case("snapshot_from_earlier_boot_is_not_running", |host| {
            init_plugin(host);
            let mut stale_snapshot = wait_for_local_snapshot("a snapshot", |_| true);
            (stale_snapshot["id"], stale_snapshot["place"]["boot"]) =
                ("0".repeat(16).into(), "earlier".into());
            let snapshot_path = get_stats_directory().join(format!("rustnet-{:016}.json", 0));
            fs::write(snapshot_path, stale_snapshot.to_string()).unwrap();
            assert_contains(&run_command(&mut make_top_command(&[])).1, &["1 killed, 1 running"]);
        }),
        make_case("forked_child_does_not_modify_snapshot", check_forked_child),
        make_case("snapshot_writes_are_atomic", check_atomic_writes),
        make_case_with_env("mkdir_failure_only_warns", path_below_file_env, |host| {
            assert_transfers_after_warning(host, "Not a directory")
        }),
        make_case("read_only_file_system_only_warns", |host| {
            mount_tmpfs("ro");
            assert_transfers_after_warning(host, "Read-only");
        }),
        make_case("file_size_limit_raises_no_signal", check_file_size_limit),
        make_case("snapshot_returns_after_enospc", check_full_file_system),
        make_case_with_env(
            "hung_file_system_blocks_no_call",
            make_rdma_env(0),
            check_hung_file_system,
        )
        .with_host(make_rdma_env(1), check_hung_file_system),
    ]
}

fn list_files() -> Vec<PathBuf> {
    fs::read_dir(get_stats_directory()).unwrap().map(|entry| entry.unwrap().path()).collect()
}

/// Returns the path of this process's snapshot.
fn wait_for_snapshot_path() -> PathBuf {
    let id = &wait_for_local_snapshot("a snapshot", |_| true)["id"];
    get_stats_directory().join(format!("rustnet-{}.json", id.as_str().unwrap()))
}

fn assert_warned_once(expected_text: &str) {
    wait_until_with_poll_delay(expected_text, || log::find_records(expected_text).pop());
    thread::sleep(Duration::from_millis(1200));
    assert_eq!(log::find_records(expected_text).len(), 1);
}

fn can_other_user_read(host: &Host, group_id: u32) -> bool {
    // The other user may have no access to the build directory.
    let binary_copy = host.scratch_dir().join("rustnet");
    fs::copy(make_top_command(&[]).get_program(), &binary_copy).unwrap();
    init_plugin(host);
    wait_for_snapshot_path();
    let (exit_code, output_text) = run_command(
        std::process::Command::new(binary_copy).arg("top").uid(OTHER_UID).gid(group_id),
    );
    assert_eq!(exit_code, 0);
    assert_ne!(output_text.contains("1 running"), output_text.contains("belong to other users"));
    output_text.contains("1 running")
}

fn check_foreign_symlink(host: &Host) {
    let target = host.scratch_dir().join("private");
    fs::create_dir(&target).unwrap();
    symlink(&target, get_stats_directory()).unwrap();
    lchown(get_stats_directory(), Some(OTHER_UID), None).unwrap();
    assert_transfers_after_warning(host, "another user's symbolic link");
    assert_eq!(fs::read_dir(target).unwrap().count(), 0);
}

/// In a world-writable directory, any kind of file may have a snapshot's name.
fn check_invalid_files(host: &Host) {
    let (symlink_target, format_file_name) = (host.scratch_dir().join("victim"), |id| {
        get_stats_directory().join(format!("rustnet-{id:016x}.json"))
    });
    fs::create_dir(get_stats_directory()).unwrap();
    fs::set_permissions(get_stats_directory(), Permissions::from_mode(0o777)).unwrap();
    fs::write(&symlink_target, "original").unwrap();
    init_plugin(host);
    let snapshot_path = wait_for_snapshot_path();
    symlink(&symlink_target, host.scratch_dir().join("link")).unwrap();
    fs::rename(host.scratch_dir().join("link"), &snapshot_path).unwrap();
    wait_until_with_poll_delay("a snapshot to replace the symlink", || {
        (!snapshot_path.is_symlink()).then_some(())
    });
    assert_eq!(fs::read_to_string(&symlink_target).unwrap(), "original");

    symlink(&symlink_target, format_file_name(1)).unwrap();
    run_shell(&format!(
        "mkfifo {:?}; mkdir {:?}; echo '{{' > {:?}",
        format_file_name(2),
        format_file_name(3),
        format_file_name(4)
    ));
    let (exit_code, output_text) = run_command(&mut make_top_command(&["--check"]));
    assert_eq!((exit_code, output_text.matches("skipped ").count()), (0, 4));
    assert_contains(&output_text, &["healthy: 1 process"]);
}

fn check_stale_snapshots(host: &Host) {
    fs::create_dir(get_stats_directory()).unwrap();
    let create_stale_file = |name: String, age_minutes: u64, len| {
        let file = File::create(get_stats_directory().join(name)).unwrap();
        file.set_len(len).unwrap();
        file.set_modified(SystemTime::now() - Duration::from_secs(60 * age_minutes)).unwrap();
        file
    };
    let format_file_name = |id: u64| format!("rustnet-{id:016x}.json");
    (1..=200).for_each(|id| _ = create_stale_file(format_file_name(id), id, 10));
    create_stale_file(format!("rustnet-{:016x}Xy12ab", 0), 500, 10);
    let unrelated_names = [
        format_file_name(7) + ".bak",
        format_file_name(7).replace(".json", ""),
        "rustnet-node1.json".into(),
    ];
    unrelated_names.iter().for_each(|name| _ = create_stale_file(name.clone(), 9999, 10));
    let locked_file = create_stale_file(format_file_name(201), 9999, 10);
    locked_file.lock().unwrap();
    init_plugin(host);
    wait_until_with_poll_delay("stale snapshots to be removed", || {
        (list_files().len() == 64 + 2 + unrelated_names.len()).then_some(())
    });
    for name in (1..=64).chain([201]).map(format_file_name).chain(unrelated_names) {
        assert!(get_stats_directory().join(&name).exists(), "{name} was deleted");
    }
}

fn check_forked_child(host: &Host) {
    let _connections = transfer_loopback(&init_plugin(host), 8);
    let snapshot_path = wait_for_snapshot_path();
    let has_snapshot_open = || {
        let entries = fs::read_dir("/proc/self/fd").unwrap().flatten();
        entries
            .flat_map(|entry| fs::read_link(entry.path()))
            .any(|target| target.starts_with(get_stats_directory()))
    };
    wait_until_with_poll_delay("the plugin to hold its snapshot", || {
        has_snapshot_open().then_some(())
    });
    let mut wait_status = -1;
    // SAFETY: the child only lists its descriptors, and then exits as a data loader's worker does.
    unsafe {
        match libc::fork() {
            0 => libc::exit(has_snapshot_open().into()),
            child_pid => libc::waitpid(child_pid, &raw mut wait_status, 0),
        };
    }
    assert_eq!(wait_status, 0, "the child held the snapshot");
    let snapshot: Value = serde_json::from_slice(&fs::read(snapshot_path).unwrap()).unwrap();
    assert_eq!(snapshot["state"], "running");
}

/// Each close of the last comm writes a snapshot, so the reader races with hundreds of writes.
fn check_atomic_writes(host: &Host) {
    let net = init_plugin(host);
    let snapshot_path = wait_for_snapshot_path();
    let writer = thread::spawn(move || {
        for _ in 0..100 {
            let (sender, receiver) = transfer_loopback(&net, 8);
            sender.close_comm();
            receiver.close_comm();
        }
    });
    while !writer.is_finished() {
        let file = File::open(&snapshot_path).unwrap();
        serde_json::from_reader::<_, Value>(&file).unwrap();
        assert!(rustnet::stats::directory::has_writer(&file));
    }
    writer.join().unwrap();
}

fn assert_transfers_after_warning(host: &Host, reason: &str) {
    let net = init_plugin(host);
    assert_warned_once(reason);
    let (sender, receiver) = transfer_loopback(&net, 1000);
    sender.close_comm();
    receiver.close_comm();
}

fn mount_tmpfs(options: &str) {
    enter_network_namespace();
    run_shell(&format!(
        "mkdir {0:?}; mount -t tmpfs -o {options} none {0:?}",
        get_stats_directory()
    ));
}

fn check_full_file_system(host: &Host) {
    mount_tmpfs("size=256k");
    let net = init_plugin(host);
    let (snapshot_path, padding_path) =
        (wait_for_snapshot_path(), get_stats_directory().join("filler"));
    let mut padding_file = File::create(&padding_path).unwrap();
    wait_until_with_poll_delay("the snapshot to be removed", || {
        _ = std::io::Write::write_all(&mut padding_file, &[0; 1 << 20]);
        (!snapshot_path.exists()).then_some(())
    });
    assert_warned_once("No space left");
    let _connections = transfer_loopback(&net, 1000);
    assert_eq!(run_command(&mut make_top_command(&["--check"])).0, 0, "the job is healthy");
    padding_file.set_len(0).unwrap();
    wait_for_local_snapshot("a new snapshot", |snapshot| snapshot["sent_bytes"] == 1000);
}

fn check_file_size_limit(host: &Host) {
    init_plugin(host);
    let (snapshot_path, original_limit) = (wait_for_snapshot_path(), getrlimit(Resource::Fsize));
    // The case's output may be a file, which the limit would apply to as well.
    let outputs = [rustix::io::dup(std::io::stdout()), rustix::io::dup(std::io::stderr())];
    let null_device = File::create("/dev/null").unwrap();
    rustix::stdio::dup2_stdout(&null_device).and(rustix::stdio::dup2_stderr(&null_device)).unwrap();
    setrlimit(Resource::Fsize, Rlimit { current: Some(100), ..original_limit }).unwrap();
    wait_until_with_poll_delay("the snapshot to be removed", || {
        (!snapshot_path.exists()).then_some(())
    });
    setrlimit(Resource::Fsize, original_limit).unwrap();
    let [stdout_copy, stderr_copy] = outputs.map(Result::unwrap);
    rustix::stdio::dup2_stdout(stdout_copy).and(rustix::stdio::dup2_stderr(stderr_copy)).unwrap();
    assert_warned_once("ulimit -f");
    wait_for_snapshot_path();
}

static IS_HUNG: AtomicBool = AtomicBool::new(false);
static HAS_BLOCKED: AtomicBool = AtomicBool::new(false);

/// Interposes glibc's `flock` for the plugin, to emulate a hung file system.
#[unsafe(no_mangle)]
extern "C" fn flock(descriptor: i32, operation: i32) -> i32 {
    while IS_HUNG.load(Ordering::Relaxed) {
        HAS_BLOCKED.store(true, Ordering::Relaxed);
        thread::park();
    }
    // SAFETY: the call takes no pointer.
    unsafe { libc::syscall(libc::SYS_flock, descriptor, operation) as i32 }
}

/// Connect, failover, close and exit all work while the directory's file system hangs.
fn check_hung_file_system(host: &Host) {
    IS_HUNG.store(true, Ordering::Relaxed);
    let connection = connect_to_peer(host);
    wait_until_with_poll_delay("a write to hang", || {
        HAS_BLOCKED.load(Ordering::Relaxed).then_some(())
    });
    transfer_across_failover(host, &connection);
    host.peer().wait_at_barrier("failed over");
    connection.close_comm();
    assert!(list_processes().is_empty());
}
