package driver

import (
	"context"
	"errors"
	"net"
	"os"
	"sync"

	"golang.org/x/sys/unix"
	"k8s.io/klog/v2"
)

// nodeTurn lets only one controller of a node have its sidecars stand for leader. They go by the host's name,
// which pods on the host's network share, so each would take the other's lease for its own.
//
// The turn is an abstract socket. All pods on that network see it, and it goes when its process dies.
type nodeTurn struct {
	address net.UnixAddr
	ctx     context.Context // The turn is given up when this ends.

	mu      sync.Mutex
	held    bool
	logOnce sync.Once
}

func newNodeTurn(ctx context.Context, driverName string) *nodeTurn {
	return &nodeTurn{address: net.UnixAddr{Net: "unix", Name: "@" + driverName + "/controller"}, ctx: ctx}
}

// take reports false while another controller has the turn. In doubt it reports true: two leaders are safe, and none is an outage.
func (t *nodeTurn) take() bool {
	t.mu.Lock()
	defer t.mu.Unlock()
	if t.held {
		return true
	}
	listener, err := net.ListenUnix("unix", &t.address)
	if err != nil {
		if !t.heldByController() {
			return true
		}
		t.logOnce.Do(func() { klog.InfoS("Standing by for another controller on this node") })
		return false
	}
	t.held = true
	context.AfterFunc(t.ctx, func() { listener.Close() })
	go func() {
		for conn, err := listener.Accept(); err == nil; conn, err = listener.Accept() {
			conn.Close()
		}
	}()
	return true
}

// heldByController goes by the holder's UID, since any user of the node can take an abstract socket.
func (t *nodeTurn) heldByController() bool {
	conn, err := net.DialUnix("unix", nil, &t.address)
	if err != nil {
		return false
	}
	defer conn.Close()
	raw, err := conn.SyscallConn()
	if err != nil {
		return false
	}
	var holder *unix.Ucred
	controlErr := raw.Control(func(fd uintptr) { holder, err = unix.GetsockoptUcred(int(fd), unix.SOL_SOCKET, unix.SO_PEERCRED) })
	return errors.Join(controlErr, err) == nil && int(holder.Uid) == os.Geteuid()
}
