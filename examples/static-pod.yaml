# Copy this to /etc/hull/manifests, and `hull serve` runs it as clock-<hostname> until the file goes.
# Prints: [app] tick
# Runs until Ctrl-C
apiVersion: v1
kind: Pod
metadata: {name: clock}
spec:
  terminationGracePeriodSeconds: 1
  containers: [{name: app, image: "busybox:1.36", command: [sh, -c, "while echo tick; do sleep 5; done"]}]
