//! Budgets, namespaces and rights, as the kernel shows them.

use super::*;

#[test]
fn containers_share_the_pods_budget() {
    standalone(async |_| {
        // Nothing reads the pipe, so dd holds on to its buffer.
        let filler = |name| {
            container(name, "mkfifo /tmp/f; sleep 999 < /tmp/f & exec dd if=/dev/zero of=/tmp/f bs=40M count=1", "")
        };
        let spec = format!(
            "restartPolicy: Never, resources: {{limits: {{memory: 64Mi}}}}, containers: [{}, {}]",
            filler("a"),
            filler("b")
        );
        apply(object("Pod", "shared", &format!("spec: {{{spec}}}")));
        assert_eq!(
            once("pod/shared", ".status.containerStatuses[*].state.terminated.reason", "OOMKilled")["status"]["qosClass"],
            "Burstable"
        );

        let limits = |memory: &str| format!("resources: {{limits: {{memory: {memory}, cpu: 500m}}}}");
        let inits = [
            container("side", IDLE, &format!("restartPolicy: Always, {}", limits("16Mi"))),
            container("init", "true", &limits("64Mi")),
        ];
        apply(pod("summed", &format!("initContainers: [{}]", inits.join(", ")), IDLE, &limits("32Mi")));
        let pod = ready("summed");
        assert_eq!(pod["status"]["qosClass"], "Guaranteed");
        let above = format!(
            "for own in $(find /sys/fs/cgroup -type d -name '*{}*'); do cat $own/../{{,../}}memory.{{max,limit_in_bytes}} 2>/dev/null || true; done",
            container_id(&pod)
        );
        assert!(sh(&above).lines().any(|limit| limit == (80 << 20).to_string()), "{}", sh(&above));
    });
}

#[test]
fn host_namespaces_and_security_settings_reach_the_kernel() {
    standalone(async |_| {
        let spaces = "readlink /proc/self/ns/net; readlink /proc/self/ns/ipc; readlink /proc/self/ns/pid";
        apply(pod(
            "host",
            "hostNetwork: true, hostIPC: true, hostPID: true",
            IDLE,
            "securityContext: {privileged: true}",
        ));
        let security = "securityContext: {runAsUser: 7, supplementalGroups: [9], sysctls: [{name: kernel.shm_rmid_forced, value: '1'}]}";
        apply(pod(
            "own",
            security,
            IDLE,
            "securityContext: {runAsGroup: 8, capabilities: {drop: [ALL], add: [net_admin]}}",
        ));
        all_ready(&["host", "own"]);
        assert_eq!(exec("host", spaces), sh(spaces));
        assert!(exec("own", spaces).lines().all(|space| !sh(spaces).contains(space)));
        exec("host", "mount -t tmpfs none /tmp");
        let seen = exec(
            "own",
            "echo $(id -u) $(id -G) $(grep CapBnd /proc/self/status) $(cat /proc/sys/kernel/shm_rmid_forced) $(wc -c < /proc/keys)",
        );
        assert_eq!(seen, "7 8 9 CapBnd: 0000000000001000 1 0");
    });
}
