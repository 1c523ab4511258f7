//! IP interfaces. Each case runs in a new network namespace.

use std::process::Command;

use rustnet_test::{Env, Host, TestCase, skip_case};

use crate::{Report, capture_report, create_case, create_command};

const SCRIPT_PROLOGUE: &str = r#"set -e; ip link set lo up
set_sysctl() { echo "$2" >/proc/sys/net/ipv4/conf/all/"$1"; }
echo 0 | tee /proc/sys/net/ipv4/conf/*/rp_filter >/dev/null
add() {
    ip link add "$1" type veth peer name "p$1"
    for end in "$1" "p$1"; do ip link set "$end" addrgenmode none up; done
    ip address add "$2" dev "$1" $3
    until ip link show "$1" | grep -q 'state UP'; do sleep 0.05; done
}"#;

/// Runs `doctor` after the shell script `setup_script`, in which `add NAME ADDRESS` creates an
/// interface.
fn run_doctor_in_namespace(host: &Host, setup_script: &str) -> Report {
    let create_namespace_command = |script: &str| {
        let mut shell_command = Command::new("unshare");
        shell_command.args([
            "--map-root-user",
            "--net",
            "sh",
            "-c",
            &format!("{SCRIPT_PROLOGUE}\n{script}"),
            "sh",
        ]);
        shell_command
    };
    if !create_namespace_command(setup_script).status().is_ok_and(|status| status.success()) {
        skip_case("cannot create a network namespace with these interfaces");
    }
    let doctor_command = create_command(host, "--only network");
    let mut shell_command = create_namespace_command(&format!("{setup_script}\nexec \"$@\""));
    capture_report(
        shell_command
            .arg(doctor_command.get_program())
            .args(doctor_command.get_args())
            .env("HOME", host.scratch_dir()),
    )
}

pub fn list_cases() -> Vec<TestCase> {
    let create_default_env = || Env::default().unset("NCCL_SOCKET_IFNAME");
    let create_ifname_env = |value| Env::default().set("NCCL_SOCKET_IFNAME", value);
    let create_finding_case =
        |name,
         env,
         setup_script: &'static str,
         [check_name, status, expected_text]: [&'static str; 3]| {
            create_case(name, env, move |host| {
                _ = run_doctor_in_namespace(host, setup_script).assert_finding(
                    check_name,
                    status,
                    expected_text,
                )
            })
        };
    let docker_setup_script = "add docker0 172.17.0.1/16; add eth0 198.18.0.1/24";
    vec![
        create_finding_case(
            "bootstrap_on_ethernet_passes",
            create_default_env(),
            docker_setup_script,
            ["bootstrap", "ok", "eth0"],
        ),
        create_finding_case(
            "exclusion_selecting_loopback_warns",
            create_ifname_env("^docker0"),
            docker_setup_script,
            ["bootstrap", "warn", "IFNAME==eth0"],
        ),
        create_finding_case(
            "bootstrap_on_container_bridge_warns",
            create_default_env(),
            "add br-34cd 172.18.0.1/16; add ens5 198.18.0.7/24",
            ["bootstrap", "warn", "IFNAME==ens5"],
        ),
        create_finding_case(
            "bootstrap_on_link_local_tunnel_warns",
            create_default_env(),
            "add tnl0 fe80::9/64 nodad; add veth0 2001:db8::9/64 nodad",
            ["bootstrap", "warn", "IFNAME==veth0"],
        ),
        create_finding_case(
            "unmatched_ifname_fails",
            create_ifname_env("eht0"),
            docker_setup_script,
            ["interfaces", "fail", "NCCL_SOCKET_IFNAME"],
        ),
        create_finding_case(
            "only_loopback_warns_about_interfaces",
            create_default_env(),
            "",
            ["interfaces", "warn", "no other host"],
        ),
        create_finding_case(
            "only_loopback_warns_about_bootstrap",
            create_default_env(),
            "",
            ["bootstrap", "warn", "127.0.0.1"],
        ),
        create_finding_case(
            "bootstrap_on_lo_uses_127_0_0_1",
            create_ifname_env("=lo"),
            "ip address add 198.19.0.1/32 dev lo; add eth0 fe80::1/64 nodad",
            ["bootstrap", "warn", "selects lo 127.0.0.1"],
        ),
        create_finding_case(
            "comm_id_overrides_the_interface_name",
            create_ifname_env("eth0").set("NCCL_COMM_ID", "172.17.0.9:29500"),
            docker_setup_script,
            ["bootstrap", "warn", "selects docker0"],
        ),
        create_finding_case(
            "off_link_comm_id_fails",
            create_default_env().set("NCCL_COMM_ID", "198.19.0.9:29500"),
            docker_setup_script,
            ["bootstrap", "fail", "NCCL_COMM_ID"],
        ),
        create_finding_case(
            "strict_rp_filter_with_two_default_routes_warns",
            create_default_env(),
            "add eth0 198.18.0.1/24; add eth1 198.18.1.1/24; set_sysctl rp_filter 1
             for i in 0 1; do ip route add default via 198.18.$i.254 metric 1$i; done",
            ["routing on 198.18.1.0/24", "warn", "from 198.18.1.1"],
        ),
        create_case(
            "node_address_fix_resolves_warning",
            create_default_env(),
            check_node_address_advice,
        ),
        create_case(
            "shared_subnet_checks_arp_and_routing",
            create_default_env(),
            check_shared_subnet,
        ),
        create_case(
            "shared_subnet_warns_with_one_named_interface",
            create_ifname_env("eth2"),
            |host| {
                let report = run_doctor_in_namespace(
                    host,
                    "add eth1 198.18.0.11/20; add eth2 198.18.1.12/20",
                );
                report.assert_finding("ARP on 198.18.0.0/20", "warn", "arp_ignore=1");
            },
        ),
    ]
}

/// Applies the command and the settings that `doctor` recommends, and expects a second run to pass.
fn check_node_address_advice(host: &Host) {
    let ipv6_uplinks = "add eth0 fe80::1/64 nodad; add eth1 fe80::1/64 nodad";
    let ipv4_uplinks = "add eth0 169.254.0.1/31; add eth1 169.254.1.1/31";
    for (uplinks, address, initial_settings) in [
        (ipv6_uplinks, "198.19.0.1", ""),
        (ipv6_uplinks, "198.19.0.1", "export NCCL_SOCKET_IFNAME==lo"),
        (ipv4_uplinks, "198.19.0.1", ""),
        (ipv6_uplinks, "2001:db8::1", ""),
        ("add eth0 169.254.0.1/16; ip address add 198.19.0.1/24 dev eth0", "198.19.0.1", ""),
    ] {
        let setup_script =
            format!("{uplinks}; ip address add {address} dev lo\n{initial_settings}");
        let report = run_doctor_in_namespace(host, &setup_script);
        let bootstrap = report.findings.iter().find(|finding| finding.check_name == "bootstrap");
        let fix = bootstrap.unwrap().fix.as_deref().expect("the bootstrap needs a fix");
        let command = fix.split('`').nth(1).unwrap_or_default();
        let settings = fix.rsplit_once("Set ").unwrap().1;
        let report =
            run_doctor_in_namespace(host, &format!("{setup_script}\n{command}\nexport {settings}"));
        report.assert_all_ok().assert_finding("bootstrap", "ok", address).assert_finding(
            "interfaces",
            "ok",
            address,
        );
    }
}

fn check_shared_subnet(host: &Host) {
    let (arp_check, routing_check) = ("ARP on 198.18.0.0/24", "routing on 198.18.0.0/24");
    let run_with_setup = |setup_script: &str| {
        run_doctor_in_namespace(
            host,
            &format!("add eth1 198.18.0.11/24; add eth2 198.18.0.12/24; {setup_script}"),
        )
    };
    let empty_table_script = "ip rule add from 198.18.0.12 table 101";
    let source_rule_script =
        format!("{empty_table_script}; ip route add 198.18.0.0/24 dev eth2 table 101");
    let strict_arp_script = "set_sysctl arp_ignore 1; set_sysctl arp_announce 2";
    run_with_setup("").assert_finding(arp_check, "warn", "arp_ignore=1");
    run_with_setup(&format!("{source_rule_script}; set_sysctl arp_ignore 1")).assert_finding(
        arp_check,
        "warn",
        "arp_announce=2",
    );
    run_with_setup(strict_arp_script)
        .assert_all_ok()
        .assert_finding(arp_check, "ok", "")
        .assert_finding(routing_check, "ok", "");
    run_with_setup(&format!("{strict_arp_script}; set_sysctl rp_filter 1")).assert_finding(
        routing_check,
        "warn",
        "rp_filter=1",
    );
    let arp_filter_script = "set_sysctl arp_filter 1";
    run_with_setup(&format!("{empty_table_script}; {arp_filter_script}")).assert_finding(
        routing_check,
        "warn",
        "from 198.18.0.12",
    );
    run_with_setup(&format!("{source_rule_script}; {arp_filter_script}")).assert_all_ok();
}
