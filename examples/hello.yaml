# Two containers that share localhost and a volume. `make run` runs this.
# The `host` image is this machine's own programs under a clean root, so nothing is downloaded.
# Prints: [client] the server sent: hello over localhost
# Prints: [server] the client wrote: hello through the volume
apiVersion: v1
kind: Pod
metadata: {name: hello}
spec:
  restartPolicy: Never
  volumes: [{name: shared, emptyDir: {}}]
  containers:
    - name: server
      image: host
      volumeMounts: [{name: shared, mountPath: /shared}]
      command:
        - perl
        - -MIO::Socket::INET
        - -le
        - |
          my $server = IO::Socket::INET->new(LocalAddr => "127.0.0.1:8080", Listen => 1) or die $!;
          my $client = $server->accept;
          print $client "hello over localhost";
          <$client>; # until the client has written its reply and hung up
          print "the client wrote: ", `cat /shared/reply` =~ s/\n//r;
    - name: client
      image: host
      volumeMounts: [{name: shared, mountPath: /shared}]
      command:
        - bash
        - -c
        - |
          until exec 3<>/dev/tcp/127.0.0.1/8080; do sleep 0.01; done 2>/dev/null
          read -r greeting <&3
          echo "the server sent: $greeting"
          echo "hello through the volume" > /shared/reply
