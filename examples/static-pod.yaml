# Copy this to /etc/hull/manifests, and `hull serve` runs it as clock-<hostname> until the file goes.
# Prints: [app] tick
# Runs until Ctrl-C
# Exits: 0
apiVersion: v1
kind: Pod
metadata: {name: clock}
spec:
  containers:
    - name: app
      image: busybox:1.36
      command: [sh, -c, "trap 'exit 0' TERM; while echo tick; do sleep 5 & wait; done"]
