package mpi

import (
	"context"
	"errors"
	"fmt"
	"io"
	"net/http"
	"os"
	"time"

	"golang.org/x/term"
	corev1 "k8s.io/api/core/v1"
	"k8s.io/client-go/kubernetes/scheme"
	"k8s.io/client-go/tools/remotecommand"
	"k8s.io/client-go/util/exec"
	"k8s.io/streaming/pkg/httpstream"
)

// Streams are the standard streams of a command. In may be nil.
type Streams struct {
	In       *os.File
	Out, Err io.Writer
	// TTY gives the command a terminal, if In is one.
	TTY bool
}

// Exec waits until the job's workers are ready, and runs a command on the first. See [ExitCode] for its result.
func (c *Client) Exec(ctx context.Context, name string, command []string, streams Streams) error {
	for _, arg := range command {
		if _, err := parseText(arg); err != nil {
			return fmt.Errorf("argument %q: %w", arg, err)
		}
	}
	v, err := c.newFollower(name).awaitStart(ctx, 0)
	if err != nil {
		return err
	}
	worker := v.first(workerRole)
	if over, _ := v.result(); over || worker == nil {
		return errors.Join(fmt.Errorf("the workers of job %s have ended", name), v.verdict())
	}

	options := remotecommand.StreamOptions{Stdout: streams.Out, Stderr: streams.Err}
	if streams.In != nil {
		options.Stdin = streams.In
		if fd := int(streams.In.Fd()); streams.TTY && term.IsTerminal(fd) {
			before, err := term.MakeRaw(fd)
			if err != nil {
				return err
			}
			defer term.Restore(fd, before) //nolint:errcheck // nothing more can be done for the terminal
			sizing, cancel := context.WithCancel(ctx)
			defer cancel()
			options.Tty, options.Stderr, options.TerminalSizeQueue = true, nil, &terminalSizes{ctx: sizing, fd: fd}
		}
	}
	executor, err := c.executor(worker, &corev1.PodExecOptions{
		Container: mainContainer, Command: command,
		Stdin: options.Stdin != nil, Stdout: true, Stderr: options.Stderr != nil, TTY: options.Tty,
	})
	if err == nil {
		err = executor.StreamWithContext(ctx, options)
	}
	if exit, ok := errors.AsType[exec.CodeExitError](err); ok {
		return exitError{fmt.Errorf("%s exited with code %d", command[0], exit.Code), exit.Code}
	}
	if err != nil {
		return fmt.Errorf("running %s on %s: %w", command[0], title(worker), err)
	}
	return nil
}

// executor speaks WebSocket, which proxies let through, or else the older SPDY.
func (c *Client) executor(p *corev1.Pod, options *corev1.PodExecOptions) (remotecommand.Executor, error) {
	url := c.core.RESTClient().Post().Namespace(p.Namespace).Resource("pods").Name(p.Name).SubResource("exec").
		VersionedParams(options, scheme.ParameterCodec).URL()
	websocket, websocketErr := remotecommand.NewWebSocketExecutor(c.config, http.MethodGet, url.String())
	spdy, spdyErr := remotecommand.NewSPDYExecutor(c.config, http.MethodPost, url)
	if err := errors.Join(websocketErr, spdyErr); err != nil {
		return nil, err
	}
	return remotecommand.NewFallbackExecutor(websocket, spdy, func(err error) bool {
		return httpstream.IsUpgradeFailure(err) || httpstream.IsHTTPSProxyError(err)
	})
}

// terminalSizes reports the terminal's size whenever it has changed.
type terminalSizes struct {
	ctx  context.Context
	fd   int
	last remotecommand.TerminalSize
}

func (t *terminalSizes) Next() *remotecommand.TerminalSize {
	for {
		width, height, err := term.GetSize(t.fd)
		if size := (remotecommand.TerminalSize{Width: uint16(width), Height: uint16(height)}); err == nil && size != t.last {
			t.last = size
			return &size
		}
		if sleep(t.ctx, 250*time.Millisecond) != nil {
			return nil
		}
	}
}
