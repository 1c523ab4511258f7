//! `rustnet top` shows the wrapped plugin's traffic, stalls and errors.

use std::process::Command;
use std::thread;
use std::time::Duration;

use rustnet_test::{Host, TestCase, TestComm, assert_contains, wait_until};
use serde_json::{Value, json};

use crate::{LATEST_ABI_VERSION, STUB_FILE_NAME, init_wrapped_stub, make_case, make_wrapping_env};

pub fn list_cases() -> Vec<TestCase> {
    vec![make_case("metrics::top_shows_each_device", make_wrapping_env(), top_shows_each_device)]
}

fn run_top(arguments: &[&str]) -> String {
    let output = Command::new(env!("CARGO_BIN_EXE_rustnet")).arg("top").args(arguments).output();
    String::from_utf8(output.unwrap().stdout).unwrap()
}

/// Waits until the send link and the receive link satisfy `is_ready`, and returns them.
fn wait_for_links(description: &str, is_ready: impl Fn(&Value, &Value) -> bool) -> [Value; 2] {
    wait_until(description, || {
        thread::sleep(Duration::from_millis(100));
        let report: Value = serde_json::from_str(&run_top(&["--json"])).unwrap();
        let links = report["processes"][0]["links"].as_array()?;
        let find_link =
            |direction| links.iter().find(|link| link["direction"] == direction).cloned();
        let (send_link, receive_link) = find_link("send").zip(find_link("receive"))?;
        is_ready(&send_link, &receive_link).then_some([send_link, receive_link])
    })
}

fn top_shows_each_device(host: &Host) {
    let (stub, net) = init_wrapped_stub(host, LATEST_ABI_VERSION, &[]);
    net.get_all_properties().unwrap();
    let (sender, receiver) = TestComm::connect_pair(&net, 0, 1);
    let regions = [&sender, &receiver].map(|connection| connection.allocate_region(1000, 1));
    for _ in 0..100 {
        sender.try_transfer(regions[0]).unwrap();
        receiver.try_transfer(regions[1]).unwrap();
    }
    stub.set_variable("stub_is_stalled", 1);
    assert_eq!(sender.try_post_request(regions[0], 0).unwrap(), None);
    let request = receiver.post_request(regions[1], 0);
    let links = wait_for_links("both links to wait", |send_link, receive_link| {
        [send_link, receive_link]
            .iter()
            .all(|link| link["waiting"]["on"] == "peer" && link["messages"] == 100)
    });
    let get_totals = |link: &Value| json!([link["transport"], link["nics"], link["bytes"]]);
    // The stub fills half of each receive buffer.
    assert_eq!(get_totals(&links[0]), json!(["vendor", ["stub0"], 100_000]));
    assert_eq!(get_totals(&links[1]), json!(["vendor", ["stub1"], 50_000]));
    assert!(links.iter().all(|link| link["latency"]["count"].as_u64() > Some(0)));
    assert_contains(run_top(&[]), &["VENDOR", "-> its peers via stub0", "<- its peers via stub1"]);

    stub.set_variable("stub_result", 6);
    net.test(request).unwrap_err();
    sender.close_comm();
    let [_, receive_link] =
        wait_for_links("the failure and the close", |send_link, receive_link| {
            send_link["connections"] == 0 && receive_link["failed_connections"] == 1
        });
    assert_contains(receive_link["error"].as_str().unwrap(), &["test", STUB_FILE_NAME, "result 6"]);
}
