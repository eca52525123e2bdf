package driver

import (
	"context"
	"crypto/rand"
	"net"
	"os"
	"runtime"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestOneControllerOfANodeHasTheTurnUntilItStops(t *testing.T) {
	name := rand.Text()
	ctx, stop := context.WithCancel(t.Context())
	defer stop()
	first, second, third := newNodeTurn(ctx, name), newNodeTurn(t.Context(), name), newNodeTurn(t.Context(), name)

	require.True(t, first.take())
	assert.False(t, second.take())
	assert.True(t, first.take(), "it keeps the turn")
	assert.True(t, newNodeTurn(t.Context(), rand.Text()).take(), "another driver has its own")

	stop()
	require.Eventually(t, func() bool { return second.take() && second.held }, time.Minute, time.Millisecond)
	assert.False(t, third.take())
}

func TestAnotherUsersSocketHoldsNoControllerBack(t *testing.T) {
	if os.Geteuid() != 0 {
		t.Skip("needs root, to listen as another user")
	}
	turn := newNodeTurn(t.Context(), rand.Text())
	var listener net.Listener
	listening := make(chan error)
	go func() {
		runtime.LockOSThread() // Only this thread changes its user, and it ends with the goroutine.
		if _, _, errno := unix.RawSyscall(unix.SYS_SETRESUID, 1041, 1041, 1041); errno != 0 {
			listening <- errno
			return
		}
		var err error
		listener, err = net.ListenUnix("unix", &turn.address)
		listening <- err
	}()
	require.NoError(t, <-listening)
	defer listener.Close()

	assert.True(t, turn.take())
}
