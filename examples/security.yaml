# A pod with as few rights as it can have, whose containers see each other's processes.
# Prints: [app] uid=1000 gid=3000
# Prints: CapBnd: 0000000000000000 NoNewPrivs: 1 Seccomp: 2
# Prints: [app] process 1 is /pause
# Prints: Read-only file system
apiVersion: v1
kind: Pod
metadata: {name: security}
spec:
  restartPolicy: Never
  shareProcessNamespace: true
  securityContext:
    runAsNonRoot: true
    runAsUser: 1000
    runAsGroup: 3000
    seccompProfile: {type: RuntimeDefault}
  containers:
    - name: app
      image: busybox:1.36
      securityContext:
        allowPrivilegeEscalation: false
        readOnlyRootFilesystem: true
        capabilities: {drop: [ALL]}
      command:
        - sh
        - -c
        - |
          id
          echo $(grep -E '^(CapBnd|NoNewPrivs|Seccomp):' /proc/self/status)
          echo process 1 is $(cat /proc/1/cmdline)
          ! touch /tmp/anything
