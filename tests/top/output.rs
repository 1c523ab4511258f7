//! Saved files as input, and the terminal and Prometheus output formats.

use std::fs;
use std::io::{BufRead, BufReader, ErrorKind};
use std::process::Command;

use rustnet_test::{Env, Host, TestCase, skip_case};
use serde_json::{Value, json};

use crate::{
    assert_contains, init_plugin, make_top_command, run_command, run_top, run_top_json,
    transfer_loopback, wait_for_local_snapshot,
};

const SPECIAL_CHARACTERS: &str = "a\"b\\c\nrustnet_x 1\x1b[2J\u{202e}";

pub fn list_cases() -> Vec<TestCase> {
    let make_case = |name: &str, body: fn(&Host)| {
        TestCase::new(format!("output::{name}")).with_host(Env::default(), body)
    };
    vec![
        make_case("saved_files_parse_in_every_encoding", check_saved_files),
        make_case("invalid_file_error_names_file", check_invalid_files),
        make_case("special_characters_are_escaped", |host| {
            let snapshot_path = save_special_character_snapshot(host);
            for format_option in ["--once", "--prometheus", "--check"] {
                let output_text = String::from_utf8(
                    make_top_command(&[format_option, &snapshot_path]).output().unwrap().stdout,
                )
                .unwrap();
                assert!(output_text.contains("rustnet_x"), "{output_text}");
                assert!(
                    output_text
                        .chars()
                        .all(|character| character == '\n' || (' '..='~').contains(&character)),
                    "{output_text:?}"
                );
                assert!(!output_text.contains("\nrustnet_x"), "{output_text}");
            }
        }),
        make_case("promtool_accepts_the_metrics", check_with_promtool),
        make_case("narrow_peer_column_distinguishes_pods", check_narrow_peer_column),
        make_case("many_links_fit_small_terminal", check_many_links),
    ]
}

pub fn make_sample_snapshot(host: &Host) -> Value {
    let _connections = transfer_loopback(&init_plugin(host), 1234);
    wait_for_local_snapshot("the message", |snapshot| {
        snapshot["sent_bytes"] == 1234 && snapshot["received_bytes"] == 1234
    })
}

pub fn save_file(host: &Host, name: &str, contents: impl AsRef<[u8]>) -> String {
    let path = host.scratch_dir().join(name);
    fs::write(&path, contents).unwrap();
    path.display().to_string()
}

fn save_special_character_snapshot(host: &Host) -> String {
    let mut snapshot = make_sample_snapshot(host);
    for field in
        ["/host", "/command", "/error", "/links/0/peer/host", "/links/0/path", "/links/0/nics/0"]
    {
        *snapshot.pointer_mut(field).unwrap() = SPECIAL_CHARACTERS.into();
    }
    snapshot["state"] = "stopped".into();
    save_file(host, "special_characters.json", snapshot.to_string())
}

fn check_saved_files(host: &Host) {
    let snapshot = make_sample_snapshot(host);
    let json_text = format!("{:#}", json!({ "processes": [snapshot] }));
    let mut older_snapshot = snapshot.clone();
    (older_snapshot["time"], older_snapshot["sent_bytes"]) = (1.into(), 0.into());
    let utf16_bytes =
        "\u{feff}".encode_utf16().chain(json_text.encode_utf16()).flat_map(u16::to_le_bytes);
    let encodings: [Vec<u8>; _] = [
        snapshot.to_string().into(),
        json!([snapshot]).to_string().into(),
        format!("\u{feff}{}", json_text.replace('\n', "\r\n")).into(),
        format!("{json_text}\n{older_snapshot}\n").into(),
        utf16_bytes.collect(),
    ];
    for contents in encodings {
        let parsed_processes =
            &run_top_json(&[&save_file(host, "input.json", contents)])["processes"];
        assert_eq!(
            json!([
                parsed_processes[0]["id"],
                parsed_processes[0]["sent_bytes"],
                parsed_processes[1]
            ]),
            json!([snapshot["id"], 1234, null])
        );
    }
}

fn check_invalid_files(host: &Host) {
    let json_text = make_sample_snapshot(host).to_string();
    let invalid_inputs = [
        ("", "the file is empty"),
        (&json_text[..100], "invalid JSON"),
        (&run_top(&[]), "the output of `rustnet top --json`"),
        ("{\"status\": \"ok\"}", "neither a snapshot"),
        (&json_text.replace("\"format\":1", "\"format\":2"), "format 2"),
        (&json_text.replace("\"links\"", "\"lynx\""), "missing field `links`"),
    ];
    for (contents, reason) in invalid_inputs {
        let (exit_code, output_text) = run_command(&mut make_top_command(&[
            "--check",
            &save_file(host, "bad.json", contents),
        ]));
        assert_eq!(exit_code, 2);
        assert_contains(&output_text, &["bad.json", reason]);
    }
    assert_contains(run_top(&[host.scratch_dir().to_str().unwrap()]), &["name them:", "*.json"]);
    let (exit_code, output_text) = run_command(&mut make_top_command(&["absent.json"]));
    assert_eq!(exit_code, 2);
    assert_contains(&output_text, &["absent.json", "No such file"]);
}

fn check_with_promtool(host: &Host) {
    let output_text = make_top_command(&["--prometheus", &save_special_character_snapshot(host)])
        .output()
        .unwrap()
        .stdout;
    let metrics_path = save_file(host, "metrics", output_text);
    let output_text = fs::read_to_string(&metrics_path).unwrap();
    let is_byte_counter =
        |line: &&str| line.starts_with("rustnet_link_bytes_total{") && line.ends_with("} 1234");
    assert_eq!(output_text.lines().filter(is_byte_counter).count(), 2);
    let mut promtool = Command::new("promtool");
    match promtool.args(["check", "metrics"]).stdin(fs::File::open(metrics_path).unwrap()).output()
    {
        Err(error) if error.kind() == ErrorKind::NotFound => skip_case("promtool is not on PATH"),
        output => assert!(output.as_ref().unwrap().status.success(), "{output:?}"),
    }
}

/// Eight processes have 400 links each, and the only waiting link must be on the screen.
fn check_many_links(host: &Host) {
    let (snapshot, directory) = (make_sample_snapshot(host), host.scratch_dir().join("many_links"));
    fs::create_dir(&directory).unwrap();
    for rank in 0..8 {
        let make_link = |peer_rank: u32| {
            let mut link = snapshot["links"][0].clone();
            link["peer"] = json!({ "id": peer_rank.to_string(), "host": "a-long-name-".repeat(5), "pid": 1, "rank": peer_rank });
            link["waiting"] = json!(
                (rank == 5 && peer_rank == 321).then(|| json!({ "seconds": 90, "on": "peer" }))
            );
            link
        };
        let mut snapshot = snapshot.clone();
        (snapshot["id"], snapshot["rank"], snapshot["place"]["boot"]) =
            (format!("{rank:016x}").into(), rank.into(), "".into());
        snapshot["host"] = "another".into();
        snapshot["links"] = (8..408).map(make_link).collect();
        fs::write(directory.join(format!("rustnet-{rank:016x}.json")), snapshot.to_string())
            .unwrap();
    }
    let frame = capture_first_frame(make_top_command(&[directory.to_str().unwrap()]), (80, 24));
    println!("{frame}");
    assert!(frame.lines().count() <= 24 && frame.lines().all(|line| line.len() < 80));
    assert_contains(&frame, &["8 running", "has waited 1.5 min for rank 321", "rank 7 on"]);
    assert_eq!(run_top(&[directory.to_str().unwrap()]).matches("-> rank").count(), 8 * 400);
}

fn check_narrow_peer_column(host: &Host) {
    let (mut snapshot, directory) = (make_sample_snapshot(host), host.scratch_dir().join("pods"));
    fs::create_dir(&directory).unwrap();
    let create_link = |index: u32| {
        let mut link = snapshot["links"][0].clone();
        let pod_host_name = format!("train-llama-nightly-eval-worker-{index}.train.svc");
        link["peer"] =
            json!({ "id": index.to_string(), "host": pod_host_name, "pid": 1, "rank": null });
        link
    };
    snapshot["links"] = (12..14).map(create_link).collect();
    fs::write(directory.join(format!("rustnet-{:016x}.json", 0)), snapshot.to_string()).unwrap();
    let frame = capture_first_frame(make_top_command(&[directory.to_str().unwrap()]), (80, 24));
    assert_contains(&frame, &["pid 1 on ...ker-12 ", "pid 1 on ...ker-13 "]);
    assert_contains(&frame, &["TRANSPORT GDR  THROUGHPUT    P50     P99 FAILOVERS  OLDEST"]);
    let frame = capture_first_frame(make_top_command(&[directory.to_str().unwrap()]), (140, 24));
    assert_contains(&frame, &["LAT_P50 LAT_P99 FAILOVERS OLDEST_REQ", ": tx ", ", rx "]);
}

fn capture_first_frame(mut command: Command, (ws_col, ws_row): (u16, u16)) -> String {
    let window_size = nix::pty::Winsize { ws_col, ws_row, ws_xpixel: 0, ws_ypixel: 0 };
    let terminal = nix::pty::openpty(&window_size, None).unwrap();
    let mut child = command.stdout(terminal.slave).spawn().unwrap();
    drop(command);
    let (mut terminal_reader, mut frame) =
        (BufReader::new(fs::File::from(terminal.master)), Vec::new());
    while !frame.ends_with(b"\x1b[J") {
        terminal_reader.read_until(b'J', &mut frame).unwrap();
    }
    child.kill().unwrap();
    child.wait().unwrap();
    let frame = String::from_utf8(frame).unwrap();
    ["\x1b[H", "\x1b[K", "\x1b[J"].iter().fold(frame, |frame, code| frame.replace(code, ""))
}
